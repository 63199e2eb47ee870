"""The page, in headless Chromium."""

import os
import shutil

import pytest
import serving
from selenium import webdriver
from serving import wait_for
from serving_envs import Exotic, Puppet

CHROMIUM, DRIVER = shutil.which("chromium"), shutil.which("chromedriver")
pytestmark = pytest.mark.skipif(
    not (CHROMIUM and DRIVER), reason="needs chromium and chromedriver, which .ci/run installs"
)

FIRST_PIXEL = """
const image = document.querySelector("img"), pen = new OffscreenCanvas(1, 1).getContext("2d");
if (image.hidden || !image.complete) return null;
pen.drawImage(image, 0, 0);
return [...pen.getImageData(0, 0, 1, 1).data];
"""


@pytest.fixture
def browser(tmp_path, monkeypatch):
    monkeypatch.setenv("no_proxy", "localhost,127.0.0.1")
    options = webdriver.ChromeOptions()
    options.binary_location = CHROMIUM
    for flag in (
        *("headless", "no-first-run", "no-proxy-server", f"user-data-dir={tmp_path / 'profile'}"),
        *(f"disable-{part}" for part in ("gpu", "quic", "sync", "dev-shm-usage")),
        *("disable-background-networking", "disable-component-update"),
        "host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1",
        *(["no-sandbox"] if os.geteuid() == 0 else []),
    ):
        options.add_argument(f"--{flag}")
    options.set_capability("goog:loggingPrefs", {"browser": "ALL"})
    with webdriver.Chrome(options, webdriver.ChromeService(DRIVER)) as driver:
        yield driver


def test_the_page_shows_live_batches(browser, tmp_path):
    def texts(selector):
        script = "return [...document.querySelectorAll(arguments[0])].map((e) => e.innerText)"
        return browser.execute_script(script, selector)

    def log_in(token):
        field = browser.find_element("id", "token")
        field.clear()
        field.send_keys(token + "\n")

    markup = "<img src=x onerror=alert(1)> & #?%"
    actions = {"actions": {"push": [[0, 0]], "say": [["a"]]}}
    with serving.running(tmp_path, token="sesame") as server:
        browser.get(server.url)
        wait_for(lambda: texts("#state") == ["This server needs its token."])
        log_in("barley")
        wait_for(lambda: texts("#state") == ["That token is wrong."])
        log_in("sesame")
        wait_for(lambda: texts("#state") == ["0 batches"])

        drawn, blind = server.make(Exotic, name=markup), server.make(Puppet, name="blind")
        blind.post("/reset")
        wait_for(lambda: texts("h2") == [markup, "blind"])
        wait_for(lambda: texts(".note")[0] == "Waiting for a reset.")
        wait_for(lambda: "no picture" in texts(".note")[1])
        assert len(browser.find_elements("tag name", "img")) == 2

        drawn.post("/reset")
        wait_for(lambda: browser.execute_script(FIRST_PIXEL) == [0, 4, 8, 255])
        for _ in range(3):
            drawn.post("/step", actions)
        wait_for(lambda: browser.execute_script(FIRST_PIXEL) == [1, 5, 9, 255])
        wait_for(lambda: texts("dd")[:4] == ["3", "1", "0.2", "0.2"])

        drawn.close()
        wait_for(lambda: texts("h2") == ["blind"])
        loaded = browser.execute_script("return performance.getEntriesByType('resource')")
        assert loaded
        assert all(entry["name"].startswith(server.url + "/v1/envs") for entry in loaded)
        assert [line for line in browser.get_log("browser") if line["source"] != "network"] == []
    wait_for(lambda: texts("#state") == ["The server does not answer."])
