from kubeletkit.images.host import host_image


def test_an_installation_that_is_a_farm_of_links_brings_the_real_one(tmp_path):
    real, farm, external = (tmp_path.resolve() / name for name in ("real", "farm", "external"))
    external.symlink_to(real)
    for name in ("bin/python3", "lib/libpython3.so", "lib/python3/os.py"):
        for root in (real, farm):
            (root / name).parent.mkdir(parents=True, exist_ok=True)
        (real / name).touch()
        (farm / name).symlink_to(external / name)
    image = host_image(str(farm / "bin/python3"), [str(farm)], [str(farm / "lib/python3")])
    assert {str(real), str(farm)} <= set(image.binds)
    assert image.links[str(external)] == str(real)
