"""A page opened in Chromium, with the actions and queries that tests need."""

import base64
import gzip
import json
import re

from waylore.tasks import all_tasks

MARKUP = '</script><img src=x onerror="document.title=1">'

_COUNT_PIXELS = """async (colour) => {
  await new Promise((done) => requestAnimationFrame(() => requestAnimationFrame(done)));
  const [red, green, blue] = colour.match(/\\w\\w/g).map((pair) => parseInt(pair, 16));
  let count = 0;
  for (const canvas of document.querySelectorAll("#map canvas")) {
    const { data } = canvas.getContext("2d").getImageData(0, 0, canvas.width, canvas.height, {});
    for (let at = 0; at < data.length; at += 4) {
      count += data[at] === red && data[at + 1] === green && data[at + 2] === blue;
    }
  }
  return count;
}"""

_CENTRE_OF_DOT = """() => {
  const canvas = document.querySelector(".leaflet-overlay-pane canvas");
  const { data } = canvas.getContext("2d").getImageData(0, 0, canvas.width, canvas.height);
  const drawn = range(data.length / 4).filter((at) => data[4 * at + 3]);
  const mean = (of) => drawn.reduce((sum, at) => sum + of(at), 0) / drawn.length;
  const { x, y } = canvas.getBoundingClientRect();
  return [x + mean((at) => at % canvas.width), y + mean((at) => Math.floor(at / canvas.width))];
}"""


def page_data(path):
    """What a page hands to its scripts."""
    packed = re.search(r'id="data">([^<]*)<', path.read_text(encoding="utf-8"))[1]
    return json.loads(gzip.decompress(base64.b64decode(packed)))


class Reader:
    """A request to any place but the page's own address, or below it, is a problem."""

    def __init__(self, browser, address, width, link=""):
        self.problems = []
        self.page = page = browser.new_page(viewport={"width": width, "height": 740})
        page.set_default_timeout(20_000)
        page.on("pageerror", self.problems.append)
        page.on("console", self._logged)
        page.on(
            "request", lambda sent: sent.url.startswith(address) or self.problems.append(sent.url)
        )
        page.goto(address + link)
        if page.locator("#map").count():
            page.wait_for_selector("body[data-drawn]")

    def _logged(self, message):
        if "willReadFrequently" not in message.text:  # a hint that `pixels` itself brings on
            self.problems.append(message.text)

    def text(self, selector="body"):
        return self.page.inner_text(selector)

    def views(self):
        return self.page.locator("#views button").all_inner_texts()

    def show(self, view):
        self.page.get_by_role("button", name=view, exact=True).click()

    def choose(self, position=0):
        """The text of what opens."""
        self.page.locator("#panel .choices button:visible").nth(position).click()
        return self.text("#panel")

    def listed(self):
        return self.page.locator("#panel .choices bdi:visible").all_inner_texts()

    def find(self, text):
        """What the panel shows after typing an id and Enter."""
        self.page.fill("#find", text)
        self.page.press("#find", "Enter")
        return self.text("#panel")

    def tour(self):
        """Open every view and the first thing in its list; the cards' texts, by view."""
        cards = {}
        for view in self.views():
            self.show(view)
            if self.page.locator("#panel .choices button:visible").count():
                cards[view] = self.choose()
            assert not re.search(r"\b(NaN|nan|None|null|undefined)\b", self.text())
            assert self.fits()
        return cards

    def pixels(self, colour):
        """How many of the map's are this colour."""
        return self.page.evaluate(_COUNT_PIXELS, colour)

    def click_dot(self, aside_px):
        """Click near the centre of the only dot on the map."""
        self.page.locator("#map").scroll_into_view_if_needed()
        self.pixels("#000000")  # waits for the drawing
        x, y = self.page.evaluate(_CENTRE_OF_DOT)
        self.page.mouse.click(x + aside_px, y + aside_px)

    def focused(self):
        return self.page.evaluate("document.activeElement.id || document.activeElement.innerText")

    def fits(self):
        return self.page.evaluate("document.documentElement.scrollWidth <= innerWidth")


def only_tasks(monkeypatch, names):
    """Have `analyze` skip every other task."""
    for task in all_tasks():
        if task.name not in names:
            monkeypatch.setattr(type(task), "fewest_trips", 10**9)
