"""Rewrites a data set's tests, whole, so that they report each step and never compare by the candidate's rules."""

import ast

# The names under which rewritten code finds the harness. They are not identifiers, so no source can use or shadow them.
STEP, PLAIN, OPERAND, TOLERANCE = "<step>", "<plain>", "<operand>", "<tolerance>"

_COMPARING_CALLS = {"approx", "isclose", "allclose", "array_equal", "assert_allclose", "assert_array_equal"} | {
    f"assert{kind}Equal" for kind in ("", "Almost", "Count", "Dict", "List", "Sequence", "Set", "Tuple")
}
_COMPARING_CALLS |= {"assertIn", "assertLess", "assertLessEqual", "assertGreater", "assertGreaterEqual"}


def guard_comparisons(tree: ast.Module) -> ast.Module:
    """Passes whatever is compared or calculated with through the harness first."""
    for node in list(ast.walk(tree)):
        match node:
            case ast.Compare(ops=ops) if not any(isinstance(op, ast.Is | ast.IsNot) for op in ops):
                is_equality = isinstance(ops[0], ast.Eq | ast.NotEq)
                is_membership = isinstance(ops[0], ast.In | ast.NotIn)
                node.left = _call(PLAIN, node.left, not (is_equality or is_membership))
                node.comparators = [_call(PLAIN, side, not is_equality) for side in node.comparators]
            case ast.BinOp():
                node.left, node.right = _call(OPERAND, node.left), _call(OPERAND, node.right)
            case ast.Call(func=ast.Name(id=name) | ast.Attribute(attr=name)) if name in _COMPARING_CALLS:
                node.args = [arg if isinstance(arg, ast.Starred) else _call(PLAIN, arg) for arg in node.args]
                if name == "approx":
                    node.func = _call(TOLERANCE, node.func)
    return tree


def mark_steps(tree: ast.Module) -> int:
    """Makes a step of each statement that asserts, at the top level or in `check`, and returns how many there are."""
    checks = [node.body for node in tree.body if isinstance(node, ast.FunctionDef) and node.name == "check"]
    steps = 0
    for body in [tree.body, *([] if test_definitions(tree) else checks)]:
        for place, statement in enumerate(body):
            if not isinstance(statement, ast.FunctionDef | ast.AsyncFunctionDef | ast.ClassDef) and _asserts(statement):
                step = _call(STEP, ast.copy_location(ast.Constant(steps), statement))
                body[place] = ast.copy_location(ast.With([ast.withitem(step)], [statement]), statement)
                steps += 1
    return steps


def test_definitions(tree: ast.Module) -> list[ast.FunctionDef | ast.AsyncFunctionDef | ast.ClassDef]:
    """What pytest would collect: `test*` functions, and classes that have such methods."""
    found: list[ast.FunctionDef | ast.AsyncFunctionDef | ast.ClassDef] = []
    for node in tree.body:
        if isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef | ast.ClassDef):
            members = node.body if isinstance(node, ast.ClassDef) else [node]
            if any(getattr(member, "name", "").startswith("test") for member in members):
                found.append(node)
    return found


def needs_pytest(tree: ast.Module) -> bool:
    """Whether running the tests takes more than calling each, as fixtures, marks and classes do."""
    definitions = test_definitions(tree)
    names = {getattr(node, "name", "") for node in tree.body} | names_in(tree)
    has_set_up = any(name.startswith(("setup_", "teardown_", "pytestmark")) for name in names)
    return bool(definitions) and (
        has_set_up
        or any(getattr(node, "decorator_list", None) for node in tree.body)
        or any(not isinstance(node, ast.FunctionDef) or node.args.args for node in definitions)
    )


def names_in(tree: ast.Module) -> set[str]:
    return {node.id for node in ast.walk(tree) if isinstance(node, ast.Name)}


def imports_in(tree: ast.AST) -> set[str]:
    modules = set()
    for node in ast.walk(tree):
        if isinstance(node, ast.Import):
            modules |= {alias.name for alias in node.names}
        elif isinstance(node, ast.ImportFrom) and node.module:
            modules.add(node.module)
    return {module.partition(".")[0] for module in modules}


def helpers_in(tree: ast.Module) -> set[str]:
    """The finished functions of a prelude. One that returns nothing is a stub for the candidate to replace."""
    functions = [node for node in tree.body if isinstance(node, ast.FunctionDef)]
    return {node.name for node in functions if any(isinstance(inner, ast.Return) for inner in ast.walk(node))}


def _asserts(statement: ast.stmt) -> bool:
    # HumanEval pads its tests with `assert True`, which must not earn partial credit.
    return any(isinstance(node, ast.Assert) and not _is_true(node.test) for node in ast.walk(statement))


def _is_true(node: ast.expr) -> bool:
    return isinstance(node, ast.Constant) and bool(node.value)


def _call(name: str, argument: ast.expr, *flags: bool) -> ast.expr:
    function = ast.copy_location(ast.Name(name, ast.Load()), argument)
    constants = [ast.copy_location(ast.Constant(flag), argument) for flag in flags]
    return ast.copy_location(ast.Call(function, [argument, *constants], []), argument)
