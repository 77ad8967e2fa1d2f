"""Small applications, each in two versions: `<<old|new>>` marks where they differ.

Each follows `PRELUDE` in a module `app`. A line `# file: name.py` starts another module.
"""

PRELUDE = """
import decimal, enum, functools, logging, operator, os, re, string, sys, threading, time, typing
from collections import Counter, OrderedDict, UserDict, defaultdict, namedtuple
from dataclasses import asdict, dataclass, field, replace
from datetime import timedelta
from decimal import Decimal
from pathlib import Path
from typing import Annotated
from zoneinfo import ZoneInfo

import pydantic
from pydantic import BaseModel, Field

from natsoc import Event

class Paid(Event):
    cents: int

initial = int
ignore = []
State = int

def evolve(state, event):
    return state + fee(event)

def fee(event):
    return 0
"""


def constant(value, use):
    return f"X = {value}\ndef fee(event): return int({use})"


CODE = {
    "an operator": "def evolve(state, event): return state <<+|->> event.cents",
    "a comparison": "def fee(event): return event.cents <<<|<=>> 100",
    "a literal's type": "def fee(event): return <<1|1.0>>",
    "a helper": "def fee(event): return <<1|2>>",
    "a lambda": "fee = lambda event: <<1|2>>",
    "a comprehension": "def fee(event): return sum(n * <<1|2>> for n in range(3))",
    "a default": "def fee(event, rate=<<1|2>>): return rate",
    "a keyword's default": "def fee(event, *, rate=<<1|2>>): return rate",
    "initial": "initial = lambda: <<0|1>>",
    "ignore": "ignore = [<<'Viewed'|'Seen'>>]",
    "an indentation": """
        def fee(event):
            total = 0
            if event.cents < 0:
                total += 1
            <<    |>>total += 2
            return total
    """,
    "what a try encloses": """
        def fee(event):
            <<int("1")|pass>>
            try:
                <<pass|int("1")>>
                return int("2")
            except ValueError:
                return 0
    """,
    "a closure": """
        def make(rate):
            return lambda event: rate
        fee = make(<<1|2>>)
    """,
    "which of two closures is called": """
        def make(rate):
            return lambda: rate
        low, high = <<make(1), make(2)|make(2), make(1)>>
        def fee(event): return high() - low()
    """,
    "functions that call each other": """
        def fee(event): return odd(3)
        def odd(n): return even(n - 1) if n else 0
        def even(n): return odd(n - 1) if n else <<1|2>>
    """,
    "a partial's argument": "evolve = functools.partial(lambda n, state, event: n, <<1|2>>)",
    "a partial's keyword": "fee = functools.partial(lambda event, n: n, n=<<1|2>>)",
    "a method of a built-in type": constant("str.<<isupper|islower>>", "X('a')"),
    "a built-in function": constant("<<min|max>>", "X(1, 2)"),
    "a table behind its get": constant("{100: <<1|2>>}.get", "X(100)"),
    "a bound method's object": """
        class Rules:
            def __init__(self, rate): self.rate = rate
            def apply(self, state, event): return self.rate
        evolve = Rules(<<1|2>>).apply
    """,
    "a callable object with slots": """
        class Rules:
            __slots__ = ("rate",)
            def __init__(self, rate): self.rate = rate
            def __call__(self, state, event): return self.rate
        evolve = Rules(<<1|2>>)
    """,
    "a decorated function": """
        def traced(function):
            @functools.wraps(function)
            def wrapper(*arguments): return function(*arguments)
            return wrapper
        @traced
        def evolve(state, event): return <<1|2>>
    """,
    "a cached function": """
        @functools.cache
        def fee(event): return <<1|2>>
    """,
    "a context manager": """
        import contextlib
        @contextlib.contextmanager
        def rate(): yield <<1|2>>
        def fee(event):
            with rate() as n: return n
    """,
    "a handler of singledispatch": """
        @functools.singledispatch
        def fee(event): return 0
        @fee.register
        def _(event: Paid): return <<1|2>>
    """,
    "a handler of singledispatchmethod": """
        class Rules:
            @functools.singledispatchmethod
            def apply(self, event): return 0
            @apply.register
            def _(self, event: Paid): return <<1|2>>
            @apply.register
            def _(self, event: int): return 0
        def fee(event): return Rules().apply(event)
    """,
    "the object of a bound singledispatchmethod": """
        @dataclass
        class Rules:
            rate: int
            @functools.singledispatchmethod
            def apply(self, event): return self.rate
        fee = Rules(<<1|2>>).apply
    """,
    "a handler in a registry": """
        HANDLERS = {}
        def on(kind): return lambda function: HANDLERS.setdefault(kind, function)
        @on(Paid)
        def _(event): return <<1|2>>
        def fee(event): return HANDLERS[type(event)](event)
    """,
    "a method with a computed name": """
        class Rules:
            def on_Paid(self): return <<1|2>>
        def fee(event): return getattr(Rules(), f"on_{type(event).__name__}")()
    """,
    "a table with a computed name": """
        class Rules:
            Paid_rates = [<<1|2>>]
        def fee(event): return getattr(Rules, type(event).__name__ + "_rates")[0]
    """,
    "a function found in globals": """
        def on_Paid(): return <<1|2>>
        def fee(event): return globals()[f"on_{type(event).__name__}"]()
    """,
    "a function found in sys.modules": """
        def on_Paid(): return <<1|2>>
        def fee(event): return getattr(sys.modules[__name__], f"on_{type(event).__name__}")()
    """,
    "a subclass that is only found": """
        class Rule: ...
        class Flat(Rule):
            rate = <<1|2>>
        def fee(event): return sum(rule.rate for rule in Rule.__subclasses__())
    """,
}

MODULES = {
    "a helper in another module": """
        from .rules import fee
        # file: rules.py
        def fee(event): return <<1|2>>
    """,
    "an attribute of a module": """
        from . import rules
        def fee(event): return rules.RATE
        # file: rules.py
        RATE = <<1|2>>
    """,
    "a module imported in a function": """
        def fee(event):
            from . import rules
            return rules.RATE
        # file: rules.py
        RATE = <<1|2>>
    """,
    "a name imported in a function": """
        def fee(event):
            from .rules import RATE
            return RATE
        # file: rules.py
        RATE = <<1|2>>
    """,
    "a module's __getattr__": """
        from . import rules
        def fee(event): return rules.RATE
        # file: rules.py
        def __getattr__(name):
            if name == "RATE": return <<1|2>>
            raise AttributeError(name)
    """,
    "which of two namesakes has a rate": """
        from .eu import Tax as Home
        from .us import Tax as Abroad
        def fee(event): return Home.rate - Abroad.rate
        # file: eu.py
        class Tax: rate = <<1|2>>
        # file: us.py
        class Tax: rate = <<2|1>>
    """,
}

VALUES = {
    "a number": constant("<<1|2>>", "X"),
    "a Decimal": constant("Decimal('<<1.0|1.00>>')", "len(str(X))"),
    "a decimal context": constant("decimal.Context(prec=<<2|3>>)", "X.divide(1000, 3)"),
    "a duration": constant("timedelta(days=<<1|2>>)", "X.days"),
    "a zone": constant("ZoneInfo('<<UTC|Asia/Tokyo>>')", "len(str(X))"),
    "a pattern": constant("re.compile('<<a|b>>')", "bool(X.match('a'))"),
    "a pattern's flags": constant("re.compile('a', <<0|re.I>>)", "bool(X.match('A'))"),
    "a template": constant("string.Template('<<1|2>>$n')", "X.substitute(n=1)"),
    "a library's value": constant("pydantic.AnyUrl('http://a:<<1|2>>')", "X.port"),
    "a relative path": constant("Path('<<a|ab>>')", "len(X.name)"),
    "a set": constant("{'a', 'b', 'c', '<<d|e>>'}", "'d' in X"),
    "a literal set": "def fee(event): return str(event) in {'a', 'b', 'c', '<<d|e>>'}",
    "a nested table": constant("{'a': [{'b': <<1|2>>}]}", "X['a'][0]['b']"),
    "a table made from a set": constant("{key: <<1|2>> for key in set('abcdefg')}", "X['a']"),
    "the order of a table": constant("<<{1: 0, 2: 0}|{2: 0, 1: 0}>>", "next(iter(X))"),
    "the order of a table's items": constant("<<{1: 0, 2: 0}|{2: 0, 1: 0}>>", "[*X.items()][0][0]"),
    "a table's default": constant("defaultdict(lambda: <<1|2>>)", "X['a']"),
    "a UserDict": constant("UserDict(a=<<1|2>>)", "X['a']"),
    "a named tuple's fields": constant("namedtuple('Rate', '<<a b|b a>>')(1, 2)", "X.a"),
    "a union's member": constant("typing.Union[str, <<Paid|int>>]", "isinstance(event, X)"),
    "a type adapter": constant(
        "pydantic.TypeAdapter(Annotated[int, pydantic.AfterValidator(lambda n: <<1|2>>)])",
        "X.validate_python(1)",
    ),
    "a list that holds itself": "X = [<<1|2>>]\nX.append(X)\ndef fee(event): return X[1][0]",
    "a value of an enum": """
        class Tier(enum.Enum):
            LOW = 0
            HIGH = <<1|2>>
        def fee(event): return list(Tier)[-1].value
    """,
    "a method of an enum": """
        class Tier(enum.Flag):
            LOW = 1
            HIGH = 2
            def rate(self): return <<1|2>>
        def fee(event): return (Tier.LOW | ~Tier.LOW).rate()
    """,
    "a class among those in a set": """
        class A:
            rate = staticmethod(lambda n=1: n)
        class B:
            rate = staticmethod(lambda n=<<2|3>>: n)
        X = {A, B}
        def fee(event): return sum(each.rate() for each in X)
    """,
    "a field of a dataclass constant": """
        @dataclass(frozen=True)
        class Rates:
            rate: int
        X = Rates(<<1|2>>)
        def fee(event): return sum(asdict(X).values())
    """,
    "a setting": """
        class Settings(BaseModel):
            rate: int
        X = Settings(rate=<<1|2>>)
        def fee(event): return X.rate
    """,
    "a setting that is dumped": """
        class Settings(BaseModel):
            rate: int
        X = Settings(rate=<<1|2>>)
        def fee(event): return sum(X.model_dump().values())
    """,
    "a subclass of str with its own repr": """
        class Code(str):
            def __repr__(self): return "Code"
        X = Code("<<1|2>>")
        def fee(event): return int(X)
    """,
}


def paid_with_net(use):
    return f"""
        class Paid(Event):
            cents: int
            @property
            def net(self): return <<1|2>>
        def fee(event):
            {use}
    """


CLASSES = {
    "a property of an event": paid_with_net("return event.net"),
    "a property in a case": paid_with_net(
        "match event:\n                case Paid(net=n): return n"
    ),
    "a property in getattr": paid_with_net("return getattr(event, 'net', 0)"),
    "a property in a template": paid_with_net("return int('{0.net}'.format(event))"),
    "a property in an attrgetter": paid_with_net(
        "return GET(event)\n        GET = operator.attrgetter('net')"
    ),
    "a property in __match_args__": """
        class Paid(Event):
            __match_args__ = ("net",)
            @property
            def net(self): return <<1|2>>
        def fee(event):
            match event:
                case Paid(n): return n
    """,
    "a computed field": """
        class Paid(Event):
            cents: int
            @pydantic.computed_field
            def net(self) -> int: return <<1|2>>
        def fee(event): return sum(event.model_dump().values())
    """,
    "a field's type": "class Paid(Event):\n    cents: <<int|float>>",
    "a field's default": "class Paid(Event):\n    tip: int = <<1|2>>",
    "a default that looks like a schema": """
        class Paid(Event):
            link: dict = {"type": "web", "ref": "<<a|b>>"}
    """,
    "a field's factory": """
        class Paid(Event):
            tip: int = Field(default_factory=lambda: <<1|2>>)
    """,
    "a field's alias": "class Paid(Event):\n    tip: int = Field(0, alias='<<cents|tip>>')",
    "the order of fields": "class Paid(Event):\n    <<a|b>>: int = 0\n    <<b|a>>: int = 0",
    "a model's settings": "class Paid(Event, str_to_lower=<<True|False>>):\n    note: str = ''",
    "a private attribute": "class Paid(Event):\n    _rate: int = <<1|2>>",
    "an event's revision": "class Paid(Event, revision=<<2|3>>): ...",
    "an event's stored name": "class Paid(Event, name='<<Paid|Settled>>'): ...",
    "an erased field's replacement": """
        from natsoc.privacy import Personal
        class Paid(Event):
            name: Annotated[str, Personal("<<?|anonymous>>")] = ""
    """,
    "a validator": """
        class Paid(Event):
            cents: int
            @pydantic.field_validator("cents")
            @classmethod
            def scale(cls, cents): return cents * <<1|2>>
    """,
    "a nested, recursive model": """
        class Part(BaseModel):
            parts: list["Part"] = []
            weight: int = <<1|2>>
        class Paid(Event):
            first: Part | None = None
            second: Part | None = None
    """,
    "model_post_init": """
        class Paid(Event):
            _rate: int = 0
            def model_post_init(self, context): self._rate = <<1|2>>
    """,
    "an upcast in a mixin": """
        class Old:
            @classmethod
            def upcast(cls, data, revision): return {"cents": <<1|2>>}
        class Paid(Old, Event, revision=2): ...
    """,
    "a hook that a library calls": """
        import json
        class Encoder(json.JSONEncoder):
            def default(self, value): return <<1|2>>
        def fee(event): return int(json.dumps(event, cls=Encoder))
    """,
    "a method that a library's base class finds": """
        import ast
        class Rules(ast.NodeVisitor):
            def visit_Constant(self, node): return <<1|2>>
        def fee(event): return Rules().visit(ast.Constant(1))
    """,
    "a method of the state's base": """
        class Base:
            def apply(self, event): return State(<<1|2>>)
        @dataclass
        class State(Base):
            balance: int = 0
        initial = State
        def evolve(state, event): return state.apply(event)
    """,
    "a method behind super": """
        class Base:
            def rate(self): return <<1|2>>
        class Rules(Base):
            def fee(self, event): return super().rate()
        fee = Rules().fee
    """,
    "the state's default": """
        @dataclass(slots=True)
        class State:
            balances: list[int] = field(default_factory=lambda: [<<1|2>>])
        initial = State
        def evolve(state, event): return replace(state)
    """,
    "a dunder": """
        class Money:
            def __radd__(self, other): return <<1|2>>
        def fee(event): return Money()
    """,
    "a metaclass": """
        class Meta(type):
            def __call__(cls): return <<1|2>>
        class Rate(metaclass=Meta): ...
        def fee(event): return Rate()
    """,
    "a descriptor": """
        class Fixed:
            def __init__(self, value): self.value = value
            def __get__(self, instance, owner): return self.value
        class Rules:
            rate = Fixed(<<1|2>>)
        def fee(event): return Rules().rate
    """,
    "a cached property": """
        class Rules:
            @functools.cached_property
            def rate(self): return <<1|2>>
        X = Rules()
        def fee(event): return X.rate
    """,
    "a class with a protocol": """
        class Rated(typing.Protocol):
            def rate(self): ...
        class Flat(Rated):
            def rate(self): return <<1|2>>
        def fee(event): return Flat().rate()
    """,
}

FILLED_BY_A_FOLD = {
    "the seed of a cache": """
        CACHE = {0: <<1|2>>}
        def fee(event): return CACHE.setdefault(event.cents, CACHE[0])
    """,
    "a handler behind a cache": """
        CACHE = {}
        def on_paid(): return <<1|2>>
        def fee(event): return CACHE.setdefault(type(event), on_paid)()
    """,
    "a global that another function raises": """
        calls = <<1|2>>
        def count():
            global calls
            calls += 1
        def fee(event):
            count()
            return calls
    """,
    "a counter in a closure": """
        def make(calls):
            def fee(event):
                nonlocal calls
                calls += 1
                return calls
            return fee
        fee = make(<<1|2>>)
    """,
    "counters on a class, a function and an object": """
        class Metrics:
            calls = <<1|2>>
        metrics = Metrics()
        def fee(event):
            Metrics.calls += 1
            metrics.last = event
            fee.seen = getattr(fee, "seen", 0) + 1
            return Metrics.calls
    """,
}

CHANGES = CODE | MODULES | VALUES | CLASSES | FILLED_BY_A_FOLD

NO_CHANGES = {
    "comments and blank lines": """
        <<|# The fee.

        >>def fee(event):
            <<|# It is flat.

            >>return 1
    """,
    "a docstring": "def fee(event):\n    <<|'The fee.'>>\n    return 1 if event else None",
    "line breaks": """
        def fee(event):
            a = b = event.cents
            return max(a,<<|
                >> b)
    """,
    "an annotation": "def fee(event<<|: Paid>>)<<| -> int>>: return 1",
    "the docs of an event and a state": """
        class Paid(Event):
            "<<Old|New>>."
            cents: int = Field(description="<<Old|New>>")
        <<|# The state.
        >>@dataclass
        class State:
            "<<Old|New>>."
            balance: int = 0
    """,
    "the lines of a class inside a function": """
        <<|# The fee.
        >>def fee(event):
            class Rules:
                "<<Old|New>>."
                rate = 1
            return Rules.rate
    """,
    "a function that the fold does not reach": "def decide(state): return <<1|2>>",
    "a method that the fold does not name": """
        class Paid(Event):
            cents: int
            def describe(self): return <<1|2>>
        def fee(event): return getattr(event, "cents", 0)
    """,
    "the order of a table that is only looked up": constant(
        "<<{1: 0, 2: 0}|{2: 0, 1: 0}>>", "X[1] + X.get(2) + (1 in X)"
    ),
    "a setting that the fold does not read": """
        class Settings(BaseModel):
            rate: int
            host: str
        X = Settings(rate=1, host="<<a|b>>")
        def fee(event): return X.rate
    """,
    "an attribute that the fold does not read": """
        class Rules:
            def __init__(self, started): self.started = started
            def __call__(self, state, event): return 1
        evolve = Rules(<<1|2>>)
    """,
    "a logger's level": """
        logger = logging.getLogger(__name__)
        logger.setLevel(<<30|40>>)
        def fee(event): return logger.debug("paid") or 0
    """,
}

RICH = '''
from . import rules

logger = logging.getLogger(__name__)
HERE = Path(__file__).parent
LOCK = threading.Lock()
MISSING = object()
SEEN = Counter()
LABELS = {name: len(name) for name in {"gold", "silver", "bronze", "tin"}}
HANDLERS = {}

class Settings(BaseModel):
    rate: Decimal
    process: int

settings = Settings(rate=Decimal("0.1"), process=os.getpid())

class Line(BaseModel, frozen=True):
    sku: Annotated[str, Field(pattern="[a-z]+")] = "a"
    parts: tuple["Line", ...] = ()

class Paid(Event, revision=2):
    """Money came in."""
    cents: Annotated[int, Field(gt=0)]
    tier: rules.Tier = rules.Tier.GOLD
    lines: tuple[Line, ...] = (Line(),)

    @classmethod
    def upcast(cls, data, revision):
        return {"cents": data["amount"]}

@dataclass(frozen=True)
class State:
    balance: Decimal = Decimal(0)
    tags: frozenset[str] = frozenset({"new", "open", "unchecked"})
    lines: tuple[Line, ...] = ()

    def add(self, amount):
        return replace(self, balance=self.balance + amount)

def on(kind):
    return lambda function: HANDLERS.setdefault(kind, function)

@on(Paid)
def _(state, event):
    from .late import bonus
    match event:
        case Paid(tier=tier) if tier.value in {"gold", "silver", "bronze"}:
            return state.add(rules.fee(event.cents) * settings.rate + LABELS[tier.value] + bonus())
    return state

def evolve(state, event):
    with LOCK:
        SEEN[type(event).__name__] += 1
    logger.debug("folding in %s, %s", HERE, os.environ.get("HOME", MISSING))
    assert event.cents > 0
    return HANDLERS[type(event)](state, event)

initial = State
# file: rules.py
import decimal, enum, functools

class Tier(enum.Enum):
    GOLD = "gold"
    TIN = "tin"

PAYING = frozenset(Tier)
CONTEXT = decimal.Context(prec=4)

@functools.cache
def fee(cents):
    return CONTEXT.divide(cents, 3 * len(PAYING))
# file: late.py
def bonus():
    return 1
'''
