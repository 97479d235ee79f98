"""Lowering passes: functions that rewrite the decomposed fx graph before it is converted."""

from truefuse.dynamo.lowering.passes._aten_lowering_pass import dump_lowering_passes, post_lowering
from truefuse.dynamo.lowering.passes.pass_utils import clean_up_graph_after_modifications

__all__ = ["clean_up_graph_after_modifications", "dump_lowering_passes", "post_lowering"]
