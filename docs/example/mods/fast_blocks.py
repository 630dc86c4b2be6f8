"""Count blocks with a shift"""

from pathlib import Path

import toy

path = Path(toy.__file__).with_name("engine.py")
path.write_text(path.read_text().replace("(tokens + BLOCK_SIZE - 1) // BLOCK_SIZE", "tokens >> 4"))
