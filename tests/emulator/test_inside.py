import json

from casebook.project import ROOT

CODE = """
import json, re, torch
from kernel_pictures import instruction_rows, wave_count
from kernel_parts import look_inside

layer, batch = torch.nn.Linear(64, 300).half().cuda(), torch.randn(200, 64).half().cuda()
inside = look_inside(lambda: layer(batch))
width, height = map(int, re.search(r"MT(\\d+)x(\\d+)", inside["name"]).groups())
tiles = [inside["writers"][y : y + height, x : x + width] for y in range(0, 200, height) for x in range(0, 300, width)]
print(json.dumps({
    "writers": sorted(sorted(set(tile.ravel().tolist())) for tile in tiles),
    "groups": inside["grid"][0] * inside["grid"][1],
    "threads": [wave_count(inside) * inside["lanes"], inside["block"][0]],
    "first": {row["job"]: row["the first"] for row in instruction_rows(inside)},
    "largest after": layer(batch).abs().max().item(),
}))
"""


def test_each_workgroup_is_seen_to_write_the_one_tile_that_its_kernels_name_promises(emulated):
    done = emulated(CODE, libraries=["hipblaslt"], cwd=ROOT / "notebooks")
    assert done.returncode == 0, done.stderr
    seen = json.loads(done.stdout)
    assert seen["groups"] > 1 and seen["writers"] == [[number] for number in range(seen["groups"])]
    assert seen["threads"][0] == seen["threads"][1]
    assert seen["first"]["multiply and add"].startswith("v_wmma")
    assert seen["largest after"] < 10, "a later launch has all its workgroups again"
