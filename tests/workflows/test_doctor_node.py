"""The doctor in a running ComfyUI."""


def test_it_reports_on_the_node_and_in_the_log_at_every_run(bench):
    doctor = bench.add("W8A8Doctor")
    earlier = bench.server.log.count("W8A8 Doctor:")  # other tests share the server
    bench.run()
    bench.run()
    lines = bench.text(doctor).splitlines()

    assert lines[-1] == "Everything that can run here passed its check.", lines
    assert [line.split()[0] for line in lines[:2]] == ["comfyui-w8a8", "comfyui"]
    assert any(line.startswith("ComfyUI's INT8 ") and line.endswith(" backend") for line in lines)
    assert bench.server.log.count("W8A8 Doctor:") == earlier + 2
