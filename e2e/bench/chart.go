package main

import (
	"encoding/json"
	"fmt"
	"html"
	"os"
	"slices"
	"strings"
)

// The colours have enough contrast on both white and near-black, so the chart needs
// no background and no knowledge of the page's theme.
const (
	inkColour = "#768390"
	barColour = "#2f81f7"

	chartWidth, barLeft, barWidth = 720, 200, 400
	rowsTop, rowHeight, barHeight = 36, 30, 20
)

// writeChart draws vkubelet's share of each of the kubelet's figures that has a goal for its ratio.
func writeChart(path, resultFile string) error {
	text, err := os.ReadFile(resultFile)
	if err != nil {
		return fmt.Errorf("run the container suite first: %w", err)
	}
	var results table
	if err := json.Unmarshal(text, &results); err != nil {
		return fmt.Errorf("%s: %w", resultFile, err)
	}
	rows := slices.DeleteFunc(results.Rows, func(r row) bool { return r.Against != kubelet || r.Goal == nil || r.Goal.Absolute })
	if len(rows) == 0 {
		return fmt.Errorf("%s does not compare vkubelet with the kubelet", resultFile)
	}

	var svg strings.Builder
	fmt.Fprintf(&svg, `<svg xmlns="http://www.w3.org/2000/svg" width="%[1]d" height="%[2]d" viewBox="0 0 %[1]d %[2]d" role="img" `+
		`font-family="Helvetica, Arial, sans-serif" font-size="14" fill="%[3]s">
<title>vkubelet's time, memory and CPU as a share of the kubelet's</title>
<text x="%[4]d" y="20" font-weight="bold" fill="%[5]s">vkubelet (less is better)</text>
<text x="%[6]d" y="20" font-weight="bold" text-anchor="end">kubelet + containerd</text>
`, chartWidth, rowsTop+len(rows)*rowHeight, inkColour, barLeft, barColour, barLeft+barWidth)
	for i, r := range rows {
		top, ours := rowsTop+i*rowHeight, min(r.Ratio, 1)*barWidth
		fmt.Fprintf(&svg, `<g transform="translate(%d %d)">
  <text x="-10" y="15" text-anchor="end">%s</text>
  <rect width="%d" height="%d" fill-opacity="0.2"/>
  <rect width="%.1f" height="%d" fill="%s"/>
  <text x="%.1f" y="15" font-weight="bold" fill="%s">%s (%s)</text>
  <text x="%d" y="15">%s</text>
</g>
`, barLeft, top, html.EscapeString(r.Name), barWidth, barHeight, ours, barHeight, barColour,
			ours+8, barColour, html.EscapeString(r.value(vkubelet)), r.ratio(), barWidth+10, html.EscapeString(r.value(kubelet)))
	}
	svg.WriteString("</svg>\n")
	return os.WriteFile(path, []byte(svg.String()), 0o644)
}
