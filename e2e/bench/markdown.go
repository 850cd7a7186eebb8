package main

import (
	"fmt"
	"math"
	"slices"
	"strconv"
	"strings"
)

func (t *table) markdown() string {
	// Where the goals point both ways, each says which.
	goals, ceiling := "goal, at most", ""
	if slices.ContainsFunc(t.Rows, func(r row) bool { return r.Goal != nil && r.Goal.Floor }) {
		goals, ceiling = "goal", "at most "
	}
	header := slices.Concat([]string{t.Title}, t.Columns, []string{"ratio", goals, "met"})
	lines := []string{line(header), strings.Repeat("|---", len(header)) + "|"}
	for _, r := range t.Rows {
		cells := []string{r.Name}
		for _, contender := range t.Columns {
			cells = append(cells, r.value(contender))
		}
		ratio, limit, met := "", "", ""
		if r.Against != "" {
			ratio = r.ratio() + " of " + r.Against
		}
		if r.Goal != nil {
			if limit, met = ceiling+r.Goal.Text, "**no**"; r.Goal.Met {
				met = "yes"
			}
			if r.Goal.Floor {
				limit = "at least " + r.Goal.Text
			}
		}
		lines = append(lines, line(append(cells, ratio, limit, met)))
	}
	return strings.Join(slices.Concat(lines, []string{"", t.Setting.String()}, t.Notes, []string{""}), "\n")
}

func line(cells []string) string { return "| " + strings.Join(cells, " | ") + " |" }

func (r row) value(contender string) string {
	value, measured := r.Values[contender]
	if !measured {
		return ""
	}
	return strings.TrimSpace(rounded(value) + " " + r.Unit)
}

// ratio takes the form of the row's goal, or with none, a fraction where that reads better.
func (r row) ratio() string {
	small := r.Ratio < 0.5
	if r.Goal != nil {
		small = r.Goal.Limit < 1
	}
	if small && r.Ratio > 0 && r.Ratio < 1 {
		return "1/" + rounded(1/r.Ratio)
	}
	return fmt.Sprintf("%.2f×", r.Ratio)
}

// rounded keeps three digits, and all before the point.
func rounded(value float64) string {
	if math.Abs(value) >= 100 {
		return strconv.FormatFloat(value, 'f', 0, 64)
	}
	return strconv.FormatFloat(value, 'g', 3, 64)
}
