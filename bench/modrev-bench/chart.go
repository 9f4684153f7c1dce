package main

import (
	"errors"
	"fmt"
	"image/color"
	"os"
	"slices"
	"strings"

	"gonum.org/v1/plot"
	"gonum.org/v1/plot/plotter"
	"gonum.org/v1/plot/vg"
	"gonum.org/v1/plot/vg/draw"
	"gonum.org/v1/plot/vg/vgsvg"

	"github.com/modrev-kv/modrev/bench/internal/load"
)

// longestBar keeps one large ratio from flattening all the others.
const longestBar = 10

// whiskers are the ratios' ranges over the rounds.
type whiskers struct {
	plotter.XYs
	plotter.XErrors
}

func (r report) saveChart(file string) error {
	if len(r.Results) == 0 {
		return nil
	}
	plot.DefaultFont.Variant, plotter.DefaultFont.Variant = "Mono", "Mono"
	var (
		names   []string
		medians plotter.Values
		ranges  whiskers
		figures plotter.XYLabels
		most    = 1.0
	)
	for _, result := range slices.Backward(r.Results) {
		ratio, y := result.ratio(load.Modrev, throughput), float64(len(names))
		figure := fmt.Sprintf("%.2fx", ratio.median)
		ratio = spread{min(ratio.least, longestBar), min(ratio.median, longestBar), min(ratio.most, longestBar)}
		names, medians, most = append(names, label(result.scenario)), append(medians, ratio.median), max(most, ratio.most)
		ranges.XYs = append(ranges.XYs, plotter.XY{X: ratio.median, Y: y})
		ranges.XErrors = append(ranges.XErrors, struct{ Low, High float64 }{ratio.median - ratio.least, ratio.most - ratio.median})
		figures.XYs = append(figures.XYs, plotter.XY{X: max(ratio.most, 1), Y: y})
		figures.Labels = append(figures.Labels, figure)
	}
	top := float64(len(names)) - 0.4

	bars, barsErr := plotter.NewBarChart(medians, vg.Points(12))
	spreads, spreadsErr := plotter.NewXErrorBars(ranges)
	labels, labelsErr := plotter.NewLabels(figures)
	parity, parityErr := plotter.NewLine(plotter.XYs{{X: 1, Y: -0.6}, {X: 1, Y: top}})
	if err := errors.Join(barsErr, spreadsErr, labelsErr, parityErr); err != nil {
		return fmt.Errorf("drawing the chart: %w", err)
	}
	bars.Horizontal, bars.Color, bars.LineStyle.Width = true, color.RGBA{R: 0x5b, G: 0x9b, B: 0xd5, A: 0xff}, 0
	labels.Offset = vg.Point{X: 6, Y: -3}
	parity.Dashes = []vg.Length{3, 3}

	p := plot.New()
	p.Title.Text = "modrev's throughput as a multiple of etcd's kubernetes.Client"
	p.X.Label.Text = "median and range of the rounds; dashed: etcd's client; bars end at 10"
	p.Add(bars, parity, spreads, labels)
	p.NominalY(names...)
	p.X.Min, p.X.Max = 0, most*1.15
	return saveSVG(p, vg.Length(80+19*len(names)), file)
}

// saveSVG lets the viewer choose its monospace font. The layout assumes the
// width of the text, and only those fonts are all equally wide.
func saveSVG(p *plot.Plot, height vg.Length, file string) error {
	canvas := vgsvg.New(720, height)
	page := draw.New(canvas)
	page.SetColor(color.White)
	page.Fill(page.Path())
	p.Draw(draw.Crop(page, 8, -8, 4, -8))
	var svg strings.Builder
	_, _ = canvas.WriteTo(&svg) // a Builder takes everything
	return os.WriteFile(file, []byte(strings.ReplaceAll(svg.String(), "Liberation Mono", "monospace")), 0o600)
}

func label(s load.Scenario) string {
	text := fmt.Sprintf("%s, %d callers", s.Work, s.Callers)
	switch {
	case s.Keys > 0:
		text = fmt.Sprintf("%s, %d keys", s.Work, s.Keys)
	case s.Events > 0:
		text = fmt.Sprintf("%s, %d events", s.Work, s.Events)
	case s.Callers == 1:
		text = s.Work + ", 1 caller"
	}
	if s.Members > 1 {
		text += fmt.Sprintf(", %d members", s.Members)
	}
	if s.RoundTrip > 0 {
		text += fmt.Sprint(", ", s.RoundTrip)
	}
	return text + " "
}
