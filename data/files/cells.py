"""A spreadsheet's cell as it is shown: its value, under its number format, in English."""

import re
from datetime import date, datetime, time, timedelta
from decimal import ROUND_HALF_UP, Context, Decimal
from typing import Any

from openpyxl.utils.datetime import to_excel
from openpyxl.utils.escape import unescape

PIECE = re.compile(
    r'(?is)"[^"]*"|[\\_*].|\[[^]]*]|general|am/pm|a/p|(?<=s)\.0+|e[+-]0+|y+|m+|d+|h+|s+|.'
)
DIGITS = ("0", "#", "?")
# Excel shows these two in the reader's own order of day and month.
SYSTEM_DATES = {"mm-dd-yy": "yyyy-mm-dd", "m/d/yy h:mm": "yyyy-mm-dd h:mm"}
EXACT = Context(prec=400, rounding=ROUND_HALF_UP)


def shown(value: Any, form: str | None) -> str:
    if value is None or isinstance(value, str):
        return unescape(value or "").replace("\r\n", "\n")
    if isinstance(value, bool):
        return str(value).upper()
    sections: list[list[str]] = [[]]  # For numbers above zero, below it, and zero.
    for piece in PIECE.findall(SYSTEM_DATES.get(form or "", form or "General")):
        if piece == ";":
            sections.append([])
        else:
            sections[-1].append(piece)
    if isinstance(value, date | time | timedelta):
        return _moment(value, sections[0])
    if "/" in sections[0] or any(re.match(r"\[[<>=]", piece) for piece in sections[0]):
        return _general(value)  # Fractions and conditions are not followed.
    index = 1 if value < 0 else 2 if value == 0 else 0
    own = index < len(sections)
    return ("-" * (value < 0 and not own) + _number(abs(value), sections[index * own])).strip()


def _general(value: float) -> str:
    return f"{Decimal(f'{value:.15g}'):f}"  # Excel keeps 15 digits.


def _literal(piece: str) -> str:
    if piece[0] == "[":  # A colour, or a currency and its locale.
        return piece[2:-1].partition("-")[0] if piece[1] == "$" else ""
    return {'"': piece[1:-1], "\\": piece[1:], "_": "", "*": ""}.get(piece[0], piece)


def _number(value: float, pieces: list[str]) -> str:
    if not (places := [n for n, piece in enumerate(pieces) if piece in DIGITS]):
        plain = ("general", "@")
        return "".join(_general(value) if p.lower() in plain else _literal(p) for p in pieces)
    point = pieces.index(".") if "." in pieces else places[-1] + 1
    whole, fraction = [n for n in places if n < point], [n for n in places if n > point]
    number = Decimal(_general(value)).scaleb(2 * pieces.count("%"))
    number = number.scaleb(-3 * pieces[places[-1] :].count(","))
    out = ["" if piece in (*DIGITS, ",") else _literal(piece) for piece in pieces]
    for n in (n for n, piece in enumerate(pieces) if re.fullmatch(r"(?i)e[+-]0+", piece)):
        mantissa, _, power = f"{float(number):.{len(fraction)}e}".partition("e")
        number, out[n] = Decimal(mantissa), f"E{int(power):+0{len(pieces[n]) - 1}}"
    rounded = number.quantize(Decimal(1).scaleb(-len(fraction)), context=EXACT)
    before, _, after = f"{rounded:f}".partition(".")
    before = before.lstrip("0").rjust(sum(pieces[n] == "0" for n in whole), "0")
    after = after.rstrip("0").ljust(sum(pieces[n] == "0" for n in fraction), "0")
    for n, digit in zip(fraction, after, strict=False):
        out[n] = digit
    if whole and "," in pieces[whole[0] : whole[-1]]:
        before, whole = re.sub(r"(?<=\d)(?=(\d{3})+$)", ",", before), whole[:1]
    for n in reversed(whole[1:]):  # Text may stand between the digits, as in a phone number.
        before, out[n] = before[:-1], before[-1:]
    out[(whole or [point])[0]] = before + out[(whole or [point])[0]]
    return "".join(out)


def _moment(value: date | time | timedelta, pieces: list[str]) -> str:
    seconds = int(exact := round(to_excel(value) * 86400, 3))
    at = datetime.combine(value, time()) if type(value) is date else value
    at = at if isinstance(at, datetime) else datetime(1900, 1, 1) + timedelta(seconds=seconds)
    codes = [piece.lower() for piece in pieces]
    units = [
        (n, code.strip("[]")[0]) for n, code in enumerate(codes) if re.match(r"\[?[ymdhs]", code)
    ]
    order = "".join(unit for _, unit in units)
    minutes = {units[found.start()][0] for found in re.finditer("(?<=h)m|m(?=s)", order)}
    hour = (at.hour % 12 or 12) if {"am/pm", "a/p"} & {*codes} else at.hour
    names = {"mmm": "%b", "mmmm": "%B", "ddd": "%a", "dddd": "%A", "am/pm": "%p"}
    names |= {"y": "%y", "yy": "%y", "yyy": "%Y", "yyyy": "%Y"}

    def text(n: int, code: str) -> str:
        counts = {"m": at.minute if n in minutes else at.month, "d": at.day, "h": hour}
        counts |= {"s": at.second, "[h": seconds // 3600, "[m": seconds // 60, "[s": seconds}
        if code in ("a/p", "mmmmm"):
            return at.strftime("%p" if code == "a/p" else "%b")[0]
        if code.startswith(".0"):
            return f"{exact % 1:.{len(code) - 1}f}"[1:]
        if code in names:
            return at.strftime(names[code])
        if found := re.fullmatch(r"(\[?([mdhs]))\2*]?", code):
            return f"{counts[found[1]]:0{len(code.strip('[]'))}}"
        return _literal(pieces[n])

    return "".join(text(n, code) for n, code in enumerate(codes)).strip()
