"""Stand-ins for the repositories that Bazel's own tools load. They forward to built-in rules."""

_RULE = """
def {name}(**kwargs):
    if hasattr(native, "{name}"):
        getattr(native, "{name}")(**kwargs)
"""

def _stand_in(context):
    context.file("WORKSPACE")
    context.file(context.path(context.attr.file).dirname.get_child("BUILD"))
    context.file(context.attr.file, "".join([_RULE.format(name = n) for n in context.attr.rules]))

stand_in = repository_rule(_stand_in, attrs = {"file": attr.string(), "rules": attr.string_list()})
