import os


def listing(root):
    return sorted(
        os.path.relpath(os.path.join(parent, name), root)
        for parent, folders, files in os.walk(root)
        for name in folders + files
    )
