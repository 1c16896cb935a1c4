// The report of `analyze`.

readData().then((data) => {
  const explorer = new Explorer(data.map);
  const traffic = new Traffic(explorer, data.traffic),
    trips = new TripViews(explorer, data);
  explorer.start(
    present([
      traffic.keys.length > 0 && traffic.speedView(),
      traffic.volumeView(),
      data.lists.map((list) => trips.view(list)),
    ]),
  );
});
