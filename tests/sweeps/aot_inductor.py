"""Saves compiled modules as AOTInductor packages, and runs them in a new Python and in C++. It takes some minutes."""

import argparse
import subprocess
import sys
import tempfile
from pathlib import Path

import torch
from torch import nn
from torch.utils import cpp_extension

import truefuse

_LIBRARIES = ["-Wl,--no-as-needed", "-ltorch", "-ltorch_cpu", "-lc10"]
_CHECK = """
import sys, torch
package = torch._inductor.aoti_load_package("model.pt2")
for x, expected in torch.load("calls.pt"):
    torch.testing.assert_close(tuple(package(x)), expected)
try:
    package(x + 100)
except RuntimeError:
    sys.exit(sys.argv[1] != "Selecting")
sys.exit(sys.argv[1] == "Selecting")
"""
_PROGRAM = """
#include <ATen/ATen.h>
#include <torch/csrc/inductor/aoti_package/model_package_loader.h>
#include <torch/csrc/jit/serialization/pickle.h>

#include <fstream>

int main() {
    std::ifstream file("calls.pt", std::ios::binary);
    auto calls = torch::jit::pickle_load({std::istreambuf_iterator<char>(file), {}}).toTuple();
    torch::inductor::AOTIModelPackageLoader package("model.pt2");
    for (const auto &call : calls->elements()) {
        const auto &parts = call.toTupleRef().elements();
        auto results = package.run({parts[0].toTensor()});
        for (size_t i = 0; i < results.size(); i++)
            if (!results[i].allclose(parts[1].toTupleRef().elements()[i].toTensor(), 1e-4, 1e-5)) return 1;
    }
    try {
        package.run({calls->elements()[0].toTupleRef().elements()[0].toTensor().new_zeros({33, 16})});
    } catch (const std::exception &) {
        return 0;
    }
    return 2;
}
"""


class Dense(nn.Module):
    def __init__(self):
        super().__init__()
        self.layer = nn.Linear(16, 8)

    def forward(self, x):
        y = self.layer(x)
        return nn.functional.gelu(y), y.T * 2, y.argmax(1)


class Selecting(Dense):
    """The size of its first result depends on data, and it fails for large inputs."""

    def forward(self, x):
        y = self.layer(x)
        return y[y > 0], self.layer.bias[x[:, 0].long()]


def _build_program(folder):
    (libraries,) = cpp_extension.library_paths()
    flags = [*(f"-I{path}" for path in cpp_extension.include_paths()), f"-L{libraries}", f"-Wl,-rpath,{libraries}"]
    command = ["c++", "-std=c++20", "-xc++", "-", *flags, *_LIBRARIES, "-o", "program"]
    subprocess.run(command, input=_PROGRAM, text=True, cwd=folder, check=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="cpu")
    device, failures = parser.parse_args().device, 0
    torch.manual_seed(0)
    batch = truefuse.Input(min_shape=(1, 16), opt_shape=(4, 16), max_shape=(32, 16))
    with tempfile.TemporaryDirectory() as folder:
        _build_program(folder)
        commands = {"Python": [sys.executable, "-c", _CHECK], "C++": ["./program"]}
        for kind in (Dense, Selecting):
            model = kind().eval().requires_grad_(False).to(device)
            fast = truefuse.compile(model, [batch], disable_tf32=True)
            truefuse.save(fast, Path(folder, "model.pt2"), output_format="aot_inductor")
            inputs = [torch.randn(rows, 16, device=device) for rows in (1, 4, 32)]
            inputs.append(torch.randn(16, 5, device=device).T)
            torch.save(tuple((x, model(x)) for x in inputs), Path(folder, "calls.pt"))
            for name, command in commands.items():
                failures += bool(code := subprocess.run([*command, kind.__name__], cwd=folder, check=False).returncode)
                print(f"{kind.__name__} from {name}:", f"FAILED ({code})" if code else "matches eager")
    return failures


if __name__ == "__main__":
    sys.exit(main())
