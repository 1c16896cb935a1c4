// The report on trips: its views, in order.

readData().then((data) => {
  const explorer = new Explorer(data.map);
  const trips = new Trips(explorer, data);
  const traffic = new Traffic(explorer, data.traffic);
  const lists = data.lists.map((list) => new RankedView(trips, list));
  const drivers = new DriversView(trips, lists, data.drivers);
  const search = new SearchView(trips, drivers);
  const roads = present([traffic.keys.length > 0 && traffic.speedView(), traffic.volumeView()]);
  const views = [lists[0], drivers.rows.length > 0 && drivers, lists.slice(1), roads, search];
  document.getElementById("views").append(search.box);
  document.getElementById("to-find").addEventListener("click", () => search.box.focus());
  explorer.start(present(views), lists[0].all.length ? lists[0] : roads[0]);
});
