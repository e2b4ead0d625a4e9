"""What is coloured in IR and in Python, both on a terminal and on the page."""

_KEYWORDS = """
    and as barrier break case class def dma dot elif else fence folding for from fusion graph host if
    import in kernel lambda launch let local loop map mma not or program reduce repeat return scan
    shared spread while with
"""

# The syntax is common to Python's and JavaScript's regular expressions.
TOKENS = {
    "comment": r"(?:^|\s)#(?: .*|$)|^; .*",
    "string": r'"[^"\n]*"',
    "type": r"\b(?:bool|bf16|index|[cfiu]\d+\w*)\[[\d,]*\]|tensor<[^>\n]*>",
    "value": r"%[\w.]+",
    "keyword": rf"\b(?:{'|'.join(_KEYWORDS.split())})\b",
    "number": r"\b(?:0x[\dA-Fa-f]+|\d+(?:\.\d+)?(?:e[-+]?\d+)?)\b",
}
