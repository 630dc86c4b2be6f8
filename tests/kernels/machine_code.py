"""Reads the machine code of a compiled kernel."""

import re
import subprocess

import triton


def disassemble(path):
    return subprocess.check_output([triton.knobs.nvidia.nvdisasm.path, "-c", path], text=True, stderr=subprocess.PIPE)


def with_loops_twice(sass):
    """The instructions, without their predicates."""
    instructions, labels = [], {}
    for label, instruction in re.findall(r"(?m)^(\.L_x_\d+):|/\*[0-9a-f]{4,}\*/\s+(?:@\S+ )?(.*?) ?;", sass):
        if label:
            labels[label] = len(instructions)
        elif (target := re.match(r"BRA.*`\((.*)\)", instruction)) and target[1] in labels:
            instructions += instructions[labels[target[1]] :]
        else:
            instructions.append(instruction)
    return instructions


def wgmma_races(sass):
    """The instructions that write to a register while a wgmma may still be reading it as its left operand.

    Neither Triton nor ptxas rules them out. The result is then wrong now and then, most often on a full GPU.
    """
    races, groups, uncommitted = [], [], set()
    for instruction in with_loops_twice(sass):
        if product := re.match(r"[HIQ]GMMA\S* R\w+, (?:R(\d+))?", instruction):
            uncommitted |= {int(product[1]) + part for part in range(4)} if product[1] else set()
            if "gsb0" in instruction:
                groups, uncommitted = [*groups, uncommitted], set()
        elif wait := re.match(r"WARPGROUP.DEPBAR.LE gsb0, (\w+)", instruction):
            groups = groups[max(0, len(groups) - int(wait[1], 16)) :]
        elif write := re.match(r"(\S+) (?:P\w+, )?R(\d+),", instruction):
            width = 4 if re.search(r"\.128|^LDSM.*\.4", write[1]) else 2 if re.search(r"\.64|WIDE", write[1]) else 1
            if any(int(write[2]) + part in uncommitted.union(*groups) for part in range(width)):
                races.append(instruction)
    return races
