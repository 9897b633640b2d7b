"""What release 68e12c3 stored still opens whole. Those files are never rewritten."""

from kubeletkit.images.store import ImageStore


def test_an_image(released):
    image = ImageStore(released / "images").get("example.com/app:v1")
    assert (image.entrypoint, image.cmd, image.env) == (("/app",), ("serve",), {"MODE": "fast"})
    assert (image.user, image.working_dir, image.stop_signal) == ("1000", "/srv", "SIGINT")
    assert (image.root / "greeting").read_text() == "hello\n"
