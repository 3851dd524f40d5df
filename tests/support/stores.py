"""A round trip of the job "sim", from paths or as a stream."""

from tests.support.trees import contents


def store(client, tree, files, stream=False):
    if not stream:
        return client.store("sim", tree(files))
    with client.upload("sim") as upload:
        for name, content in files.items():
            with upload.open(name) as file:
                file.write(content)
    return upload.result


def restored(client, target):
    client.restore("sim", target)
    return contents(target)
