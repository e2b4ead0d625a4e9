"""Times the page for a program of about 5,000 kernels against one of about 100, in headless Chromium.

python -m benchmarks.viewer_scale
"""

import tempfile
import time
from pathlib import Path

import xpujax
from benchmarks.workloads import block_shapes, build
from tests.xpujax.viewer.browser import open_browser

# Each waits until the page has drawn what the action asked for.
_SETTLED = """
const done = arguments[0];
const isBusy = () => document.querySelector("[aria-busy=true]");
const wait = () => (isBusy() ? setTimeout(wait) : requestAnimationFrame(end));
const end = () => done(performance.now() - start);
wait();
"""
_ACTIONS = {
    "select a line": "document.querySelector('#source .linked').click();",
    "select a kernel": "document.querySelector('#kernels .linked').click();",
    "sort by name": "document.querySelectorAll('#kernels .head button')[1].click();",
    "show the graph": "[...document.querySelectorAll('#stages button')][2].click();",
    "zoom": "timeline.dispatchEvent(new WheelEvent('wheel', {deltaY: -99}));",
}


def main() -> None:
    step, (params, tokens) = build("gpt_train")
    with xpujax.options(cache_dir="off"), tempfile.TemporaryDirectory() as folder, open_browser() as browser:
        for layers in (4, 210):
            blocks = [block_shapes(False, 256)] * layers
            start = time.process_time()
            report = xpujax.jit(step).lower(params | {"blocks": blocks}, tokens).report()
            compiled, path = time.process_time(), Path(folder, f"{layers}.html")
            report.to_html(path)
            print(
                f"{len(report.kernels):,} kernels: {compiled - start:.1f} s of CPU to trace and compile, "
                f"{time.process_time() - compiled:.1f} s to write {path.stat().st_size / 1e6:.1f} MB"
            )
            browser.get(path.as_uri())
            print(f"  {'open':16}{browser.execute_async_script('const start = 0;' + _SETTLED):6.0f} ms")
            for name, action in _ACTIONS.items():
                script = f"const start = performance.now(); {action}{_SETTLED}"
                print(f"  {name:16}{browser.execute_async_script(script):6.0f} ms")


if __name__ == "__main__":
    main()
