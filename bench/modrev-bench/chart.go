package main

import (
	"fmt"
	"os"
	"strings"

	"github.com/modrev-kv/modrev/bench/internal/load"
)

const (
	// longestBar keeps one large ratio from flattening all the others.
	longestBar = 8
	// In pixels. A bar of 1x is unit long.
	labelWidth, unit, barHeight, gap, top = 290, 48, 10, 7, 58
	chartWidth                            = labelWidth + unit*longestBar + 60
)

var bars = []struct {
	who         load.Contender
	name, color string
}{{load.Modrev, "Store", "#2f7ec7"}, {load.Client, "NewClient", "#e39b35"}, {load.Floor, "floor", "#aaaaaa"}}

// saveChart draws each scenario's median ratios as bars, with their ranges over the rounds.
func (r report) saveChart(file string) error {
	if len(r.Results) == 0 {
		return nil
	}
	var svg strings.Builder
	draw := func(format string, args ...any) { fmt.Fprintf(&svg, format+"\n", args...) }
	x := func(ratio float64) float64 { return labelWidth + unit*min(ratio, longestBar) }
	draw(`<text x="10" y="18">Throughput as a multiple of etcd's client (dashed): median and range. Bars end at %dx.</text>`, longestBar)
	for i, bar := range bars {
		draw(`<rect x="%d" y="30" width="10" height="10" fill="%s"/><text x="%d" y="39">%s</text>`, labelWidth+110*i, bar.color, labelWidth+110*i+15, bar.name)
	}
	y := top
	for _, result := range r.Results {
		draw(`<text x="%d" y="%d" text-anchor="end">%s</text>`, labelWidth-6, y+barHeight-1, label(result.scenario))
		for _, bar := range bars {
			if len(result.Rounds[bar.who]) == 0 {
				continue
			}
			ratio := result.ratio(bar.who, throughput)
			draw(`<rect x="%d" y="%d" width="%.1f" height="%d" fill="%s"/><path d="M%.1f %dH%.1f" stroke="black"/><text x="%.1f" y="%d">%.2fx</text>`,
				labelWidth, y, x(ratio.median)-labelWidth, barHeight, bar.color, x(ratio.least), y+barHeight/2, x(ratio.most), x(max(ratio.most, 1))+5, y+barHeight-1, ratio.median)
			y += barHeight + 1
		}
		y += gap
	}
	draw(`<path d="M%.1f %dV%d" stroke="black" stroke-dasharray="3"/>`, x(1), top-gap, y)
	const page = `<svg xmlns="http://www.w3.org/2000/svg" width="%d" height="%d" font-family="monospace" font-size="11">` + "\n" +
		`<rect width="100%%" height="100%%" fill="white"/>` + "\n%s</svg>\n"
	return os.WriteFile(file, fmt.Appendf(nil, page, chartWidth, y+gap, svg.String()), 0o600)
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
	return text
}
