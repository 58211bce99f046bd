import catalogue


class Tree:
    pass


catalogue.MODELS["tree"] = Tree
