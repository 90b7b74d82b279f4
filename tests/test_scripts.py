"""A pasted script is read as its shell would read it, or refused with the cause."""

import os
import subprocess

import pytest

from bisect_trt import InputError
from bisect_trt.config.command import read_command

LINE = "trtexec --onnx=m.onnx"
OFF = "NVIDIA_TF32_OVERRIDE"
BASH = [
    f"#!/bin/bash\n# export {OFF}=0\n# Don't build with trtexec --int8\n{LINE} \\\n  --fp16 # --bf16\necho done\n",
    f"set -eu\nexport {OFF}=0\n{LINE}\nunset {OFF}",
    f"{OFF}=0\n{LINE}",
    f"{OFF}=0\nexport {OFF}\n{LINE}",
    f"set -a\n{OFF}=0\nset +a\n{LINE}",
    f"{OFF}=0 true\n{LINE}\nexport {OFF}=0",
    f"export {OFF}=0\nunset {OFF}\n{LINE}",
    f"(export {OFF}=0; cd a)\n{LINE}",
    f"export {OFF}=0; {OFF}=1 {LINE}",
    f'F="--fp16 --noTF32"; env {OFF}=0 {LINE} $F --saveEngine=m-$(date +%Y%m%d).plan',
    'NAME=m\nDIR="a b"\ntrtexec --onnx="$DIR/${NAME}.onnx" "--${KIND:-fp16}"',
    'F=--fp16\nF="$F --noTF32"\nF+=" --refit"\ntrtexec --onnx=a\\ b/m.onnx $F',
    'ARGS=(\n  "--onnx=a b/m.onnx" # it\'s the model\n  --fp16\n)\nARGS+=(--refit)\ntrtexec "${ARGS[@]}"',
    f"cd a && {LINE} --fp16 2>&1 | cat",
    f"cd a || exit 1\ncd ..\ncd 'a b'\n{LINE}\ncd ..",
    f"pushd a >/dev/null\npopd >/dev/null\n{LINE}",
    "cd a\ntrtexec --onnx=$PWD/m.onnx",
    f"cat >/dev/null <<EOF\ndon't trtexec --onnx=other.onnx\nEOF\n{LINE} \\\n `# fast` --fp16",
    f"echo {LINE} --int8 >/dev/null\nif [ ! -f m.plan ]; then\n  {LINE} --fp16\nfi",
    f"{LINE} --fp16\nexit 0\n{LINE}",
    "T=trtexec\n$T --onnx='$m.onnx' \\\n --fp16 \\\n # --bf16",
]


@pytest.mark.parametrize("script", BASH)
def test_a_script_is_read_as_bash_runs_it(script, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for folder in ("a", "a b"):
        (tmp_path / folder).mkdir()
    program = tmp_path / "trtexec"
    program.write_text(f'#!/bin/sh\nprintf "%s\\n" "$PWD" "${OFF}" "$@" > {tmp_path}/call\n')
    program.chmod(0o755)
    subprocess.run(["bash", "-c", script], env={"PATH": f"{tmp_path}:{os.defpath}"}, check=True, capture_output=True)
    folder, override, model, *flags = (tmp_path / "call").read_text().splitlines()
    command = read_command(script)
    assert (tmp_path / command.model).resolve() == (tmp_path / folder / model.removeprefix("--onnx=")).resolve()
    assert command.options == read_command(" ".join([LINE, *flags, *["--noTF32"] * (override == "0")])).options


@pytest.mark.parametrize(
    ("script", "model", "options"),
    [
        ("trtexec.exe --onnx=m.onnx ^\r\n --noTF32\r\npause\r\n", "m.onnx", {"tf32": False}),
        (
            f"@echo off\r\nREM don't set {OFF}=0\r\n:: trtexec --onnx=old.onnx\r\nset F=--fp16 --refit\r\n"
            'set "Dir=C:\\my models"\r\ncd /d "%DIR%"\r\ntrtexec --onnx=new\\m.onnx %f%',
            "C:/my models/new/m.onnx",
            {"fp16": True, "refit": True},
        ),
        (f'set "{OFF}=0" && {LINE}', "m.onnx", {"tf32": False}),
        (f"set {OFF}=0\nset {OFF}=\n{LINE}", "m.onnx", {}),
        (f"$env:{OFF}=0; .\\trtexec.exe --onnx=m.onnx", "m.onnx", {"tf32": False}),
        (
            f"<# it's {LINE}\n#>\n$Env:{OFF} = \"0\"\n$name = 'my m'\nSet-Location ..\\out\n"
            '& "C:\\Program Files (x86)\\trtexec.exe" --onnx="$Name.onnx" `\n  --fp16 # fast',
            "../out/my m.onnx",
            {"tf32": False, "fp16": True},
        ),
        (f"$env:{OFF}=0\nRemove-Item Env:{OFF}\n{LINE}", "m.onnx", {}),
        (f"root@box:/w# {LINE} --fp16", "m.onnx", {"fp16": True}),
        (f"# {LINE}", "m.onnx", {}),
        (f"{LINE} --fp16^\n --refit --saveEngine=out\\", "m.onnx", {"fp16": True, "refit": True}),
        (f"{LINE} --fp16\\", "m.onnx", {"fp16": True}),
        (f"%cd /content\n!{LINE}", "/content/m.onnx", {}),
        (f"docker run -e {OFF}=0 -v $(id -u):/w image {LINE}", "m.onnx", {"tf32": False}),
        (
            f"pip install polygraphy onnx\npolygraphy inspect model m.onnx\n{LINE} --fp16\ntrtexec --loadEngine=m.plan",
            "m.onnx",
            {"fp16": True},
        ),
        ("polygraphy convert m.onnx --tf32 -o $OUT/m.plan", "m.onnx", {}),
    ],
)
def test_other_shells_and_prompts(script, model, options):
    command = read_command(script)
    assert (command.model, command.options) == (model, options)


def test_every_file_is_sought_in_the_scripts_folder():
    command = read_command(
        f"cd w\n{LINE} --loadInputs='x:0':x.bin,y:/y.bin,z:D:/z.bin --plugins=p.so --timingCacheFile=t"
    )
    assert command.inputs == ["x:0:w/x.bin,y:/y.bin,z:D:/z.bin"]
    assert command.options == {"plugins": ["w/p.so"], "timing_cache": "w/t"}


def test_what_was_not_used_is_listed():
    command = read_command(f"source env.sh\nexport CUDA_VISIBLE_DEVICES=1\n{LINE}")
    assert command.ignored == ["CUDA_VISIBLE_DEVICES", "1 other command"]


@pytest.mark.parametrize(
    ("script", "cause"),
    [
        ("polygraphy run m.onnx --onnxrt --trt $PRECISION", r"'\$PRECISION'"),
        ("polygraphy run m.onnx --trt --atol 1 %PRECISION%", "'%PRECISION%'"),
        ("trtexec --onnx=$1", r"'\$1'"),
        ("$TRTEXEC --onnx=m.onnx", r"'\$TRTEXEC'"),
        ("trtexec --onnx=$(ls *.onnx | head -1)", r"'\$\(ls"),
        (f"for p in fp16 int8; do {LINE} --$p; done", "p', whose value"),
        (f'F=""\nif [ -n "$FAST" ]; then F=--fp16; fi\n{LINE} $F', "'F'"),
        (f'[ -n "$EXACT" ] && export {OFF}=0\n{LINE}', OFF),
        (f"@echo off\nif exist x set {OFF}=0\n{LINE}", OFF),
        (f"if ($exact) {{ $env:{OFF} = 0 }}\n{LINE}", OFF),
        (f"$a = 1\nSet-Item Env:{OFF} 0\n{LINE}", OFF),
        (f'cd "$(dirname "$0")"\n{LINE}', "cd depends on"),
        (f"export {OFF}=0\nenv -u {OFF} {LINE}", OFF),
        (f"export {OFF}=0\nsudo {LINE}", "under sudo"),
        (f"cd /d %~dp0\n{LINE}", "cd depends on '%~dp0'"),
        (f"{LINE} \\\n  # --fp16 \\\n  --noTF32", "starts with '--noTF32'"),
        (f"#!/bin/sh\n# {LINE}", "got 0"),
    ],
)
def test_what_only_a_run_could_tell_is_refused(script, cause):
    with pytest.raises(InputError, match=cause):
        read_command(script)
