"""Random constants, as SQL."""

WORDS = ("ash", "birch", "cedar", "elm", "fir", "it''s", "müde", "=1+1", "a,b", "")


def constant(random, column):
    if column.name.startswith("region"):
        return "'EU'"
    if column.name != "name" and random.random() < 0.12:
        return "NULL"
    number = random.randrange(10)
    if column.name.startswith("secret"):
        return f"'s{random.randrange(16**4):x}'"
    if column.name == "salary":
        return str(random.randrange(100, 1000))
    return {
        "int": str(number),
        "numeric(8, 2)": f"{number}.25",
        "json": f"""'{{"z": {number}, "a": [1]}}'""",
        "jsonb": f"""'{{"k": {number}}}'""",
        "int[]": f"'{{{number},1}}'",
        "boolean": random.choice(["true", "false"]),
        "date": f"'2024-03-1{number}'",
    }.get(column.type, f"'{WORDS[number]}'")
