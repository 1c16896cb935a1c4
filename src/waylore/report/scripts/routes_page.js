// The server's page: the route through the places that were clicked, and what the first can reach.

const REACH_MINUTES = 15,
  MOST_STOPS = 26; // each has a letter
const ROUTE_STYLE = { colour: "#0072b2", width: 5, label: "Route" };
const REACH_STYLE = { colour: "#009e73", width: 9, label: `Within ${REACH_MINUTES} minutes of A` };

const letter = (at) => String.fromCharCode(65 + at);
const minutes = (seconds) => (seconds / 60).toFixed(seconds < 570 ? 1 : 0);
const kilometres = (metres) => `${(metres / 1000).toFixed(1)} km`;
const banner = (text) => el("p", { class: "banner", role: "alert" }, text);
const statusNote = (status = "ok") => status !== "ok" && banner(`Status: ${status}.`);

/** The server's reply. Addresses are relative, so that the page works behind a proxy's prefix. */
async function ask(path, query, signal) {
  const address = new URL(`${path}?${new URLSearchParams(query)}`, location.href);
  try {
    return await (await fetch(address, { signal })).json();
  } catch {
    return { message: "The server did not answer." };
  }
}

/** The stops, day and hour of a state. What it lacks is the present, on the map's own clock. */
function question(state, timeZone) {
  const now = new Date().toLocaleString("sv-SE", { timeZone }); // as 2026-03-02 08:30:00
  const stops = (state.stops ?? "").split(";").map((stop) => stop.split(",").map(Number));
  return {
    stops: stops.filter((stop) => stop.length === 2 && stop.every(Number.isFinite)),
    day: /^\d{4}-\d\d-\d\d$/.test(state.day) ? state.day : now.slice(0, 10),
    hour: Number(/^(1?\d|2[0-3])$/.test(state.hour) ? state.hour : now.slice(11, 13)),
  };
}

function routeFacts({ routes: [route], waypoints }) {
  const { duration_low: low, duration_high: high, legs } = route;
  const stop = ({ name, distance }, at) => [
    letter(at),
    present([
      name || "Unnamed road",
      distance >= 50 && `${number(distance)} m from the click`,
      at > 0 && legs.length > 1 && `${minutes(legs[at - 1].duration)} min from ${letter(at - 1)}`,
    ]).join(", "),
  ];
  return [
    el("h3", { id: "time" }, `${minutes(route.duration)} min`),
    high > low && el("p", {}, `8 trips in 10 take ${minutes(low)} to ${minutes(high)} min.`),
    statusNote(route.status),
    facts([["Distance", kilometres(route.distance)], ...waypoints.map(stop)]),
  ];
}

function reachFacts({ features, status }) {
  const roads = (area) => `${number(area.properties.road_m / 1000)} km of road can be reached.`;
  return [statusNote(status), features.map((area) => el("p", {}, roads(area)))];
}

function sourceNote({ models, recent_trips: recent }) {
  const engine = models?.["travel-time"]?.engine;
  const source = engine ? `the fleet's model (${engine})` : "the map alone: no model is loaded";
  const traffic = recent > 0 && `It also has ${number(recent)} recent trips, for their traffic.`;
  return models && note(present([`Times come from ${source}.`, traffic]).join(" "));
}

function routeView(explorer, { profile, zone }) {
  const { map } = explorer;
  const asked = () => question(explorer.state, zone);
  const place = ([lon, lat]) => map.leaflet.project([lat, lon], map.base.zoom);
  const setStops = (stops) => explorer.go({ stops: stops.join(";") }, { keepFocus: true });
  const setTime = () => {
    explorer.go({ day: day.value, hour: hour.value }, { replace: true, keepFocus: true });
  };
  const day = el("input", { id: "day", type: "date", onchange: setTime });
  const hour = el("input", { id: "hour", type: "range", min: 0, max: 23, oninput: setTime });
  const [clock, answer] = [el("strong", {}), el("div", { id: "answer", "aria-live": "polite" })];
  const undo = el("button", { onclick: () => setStops(asked().stops.slice(0, -1)) }, "Undo");
  const clear = el("button", { onclick: () => setStops([]) }, "Clear");
  let pending = new AbortController();

  const draw = (stops, route, areas = []) => {
    const style = { color: REACH_STYLE.colour, weight: 1, fillOpacity: 0.18 };
    const line = route?.geometry.coordinates.map(place);
    map.setOverlays([
      areas.map((area) => L.geoJSON(area, { style, interactive: false })),
      line && [map.line([line], ROUTE_STYLE), map.arrows(line, 5, ROUTE_STYLE.colour)],
      stops.map((stop, at) => map.pin(place(stop), letter(at), "#1b2733")),
    ]);
    explorer.legend("", present([route && ROUTE_STYLE, areas.length > 0 && REACH_STYLE]));
  };

  const overview = async () => {
    pending.abort();
    const { signal } = (pending = new AbortController());
    const { stops, ...time } = asked();
    const text = `${String(time.hour).padStart(2, "0")}:00`;
    [day.value, hour.value, clock.textContent] = [time.day, time.hour, text];
    undo.disabled = clear.disabled = !stops.length;
    answer.setAttribute("aria-busy", true);
    const [departure, [lon, lat] = []] = [`${time.day}T${text}`, stops[0]];
    const shape = { departure, geometries: "geojson", overview: "full" };
    const [health, reach, found] = await Promise.all([
      ask("health", {}, signal),
      stops[0] && ask("v1/isochrones", { lon, lat, minutes: REACH_MINUTES, departure }, signal),
      stops[1] && ask(`route/v1/${profile}/${stops.join(";")}`, shape, signal),
    ]);
    if (signal.aborted) return;
    draw(stops, found?.routes?.[0], reach?.features);
    const content = [
      found && [heading("Route"), found.routes ? routeFacts(found) : banner(found.message)],
      reach && heading(REACH_STYLE.label),
      reach && (reach.features ? reachFacts(reach) : banner(reach.message)),
      note(`Click the map to ${stops.length ? "add a stop" : "choose where to start"}.`),
      sourceNote(health),
    ];
    answer.replaceChildren(...present(content));
    answer.setAttribute("aria-busy", false);
  };

  const pick = (clicked) => {
    const { lng, lat } = map.latLng(clicked).wrap();
    setStops([...asked().stops.slice(0, MOST_STOPS - 1), [lng.toFixed(5), lat.toFixed(5)]]);
  };
  const controls = [
    el("label", {}, "Day ", day),
    el("label", {}, "Leave at ", clock, ` (${zone})`, hour),
    el("p", {}, undo, " ", clear),
    answer,
  ];
  return { name: "route", controls, list: () => [], card: () => undefined, overview, pick };
}

readData().then((data) => {
  const explorer = new Explorer(data.base);
  explorer.start([routeView(explorer, data)]);
});
