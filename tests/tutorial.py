"""The tutorial's classes, as it prints them."""

import ast
import re
from pathlib import Path

PAGE = (Path(__file__).parents[1] / "docs/tutorial.md").read_text(encoding="utf-8")
_CODE = ast.parse("\n".join(re.findall(r"```python\n(.*?)```", PAGE, re.DOTALL)))
_CODE.body = [x for x in _CODE.body if isinstance(x, ast.ClassDef | ast.Import | ast.ImportFrom)]
LINES = {x.name: x.end_lineno - x.lineno + 1 for x in _CODE.body if isinstance(x, ast.ClassDef)}
exec(compile(_CODE, "tutorial.md", "exec"), globals())
