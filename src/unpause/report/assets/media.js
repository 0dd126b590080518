// One gallery for each media key: the runs side by side, at the step that its slider picks.

function frameElement(frame, name) {
  if (!frame) return element("small", "", "Nothing yet at this step.");
  if (frame.kind === "text") return element("pre", "", frame.content);
  if (frame.kind === "video") {
    return Object.assign(element("video"), { src: frame.content, controls: true, loop: true, muted: true, autoplay: true });
  }
  const image = Object.assign(element("img"), { src: frame.content, alt: name });
  image.onload = () => image.classList.toggle("enlarged", 2 * image.naturalWidth < image.clientWidth);
  return image;
}

function gallery({ name, tracks }, runs) {
  const steps = [...new Set(tracks.flatMap((track) => track.frames.map((frame) => frame.step ?? 0)))].sort((a, b) => a - b);
  const numbered = tracks.some((track) => track.frames.some((frame) => frame.step !== null));
  const slider = Object.assign(element("input"), { type: "range", max: steps.length - 1, hidden: steps.length < 2 });
  Object.assign(slider, { value: slider.max, ariaLabel: `Step of ${name}` });
  const caption = element("output");
  const figures = tracks.map((track) => {
    const figure = element("figure");
    figure.dataset.run = track.run;
    return figure;
  });

  slider.oninput = () => {
    const step = steps[slider.value];
    caption.textContent = numbered ? `step ${step.toLocaleString("en")}` : "";
    tracks.forEach((track, index) => {
      const run = runs[track.run];
      const frame = track.frames.findLast((frame) => (frame.step ?? 0) <= step);
      const earlier = frame?.step != null && frame.step !== step ? `step ${frame.step.toLocaleString("en")}` : "";
      const label = element("figcaption", "", swatch(run.colour), run.name, " ", element("small", "", earlier));
      label.hidden = runs.length === 1;
      figures[index].replaceChildren(frameElement(frame, name), label);
    });
  };
  slider.oninput();
  const head = element("div", "", element("h3", "", name), slider, caption);
  const card = element("div", "card gallery", head, element("div", "figures", ...figures));
  card.style.flex = `1 1 ${150 + 260 * tracks.length}px`;
  return card;
}
