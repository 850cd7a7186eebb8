package main

import (
	"encoding/json"
	"fmt"
	"os"
	"slices"
)

// measure names a quantity in the JSON.
type measure string

const (
	oneReady        measure = "one_ready_ms"
	oneGone         measure = "one_gone_ms"
	oneWrites       measure = "one_status_writes"
	allReady        measure = "all_ready_s"
	allGone         measure = "all_gone_s"
	allWrites       measure = "all_status_writes"
	nodesReady      measure = "nodes_ready_s"
	memory          measure = "memory_mib"
	heldMemory      measure = "held_memory_mib"
	idleCPU         measure = "idle_millicores"
	scrapeCPU       measure = "scrape_cpu_ms"
	lapses          measure = "lapses"
	podTime         measure = "pod_ms"
	podMemory       measure = "pod_kib"
	addedTime       measure = "added_ms"
	ownMemory       measure = "own_anonymous_mib"
	jobMemory       measure = "job_anonymous_mib"
	upload          measure = "upload_mib_s"
	download        measure = "download_mib_s"
	firstByte       measure = "first_byte_ms"
	directUpload    measure = "direct_upload_mib_s"
	directDownload  measure = "direct_download_mib_s"
	directFirstByte measure = "direct_first_byte_ms"
	linkedMemory    measure = "linked_peak_mib"
	peakMemory      measure = "peak_mib"
	afterCrash      measure = "after_crash_s"
	afterDeletion   measure = "after_deletion_s"
)

// samples are all the readings of one contender.
type samples map[measure][]float64

func (s samples) add(m measure, value float64) { s[m] = append(s[m], value) }

// table is a suite's results. Its maps are by contender.
type table struct {
	Title   string             `json:"title"`
	Setting setting            `json:"setting"`
	Columns []string           `json:"contenders"`
	Rows    []row              `json:"rows"`
	Notes   []string           `json:"notes,omitempty"`
	Samples map[string]samples `json:"samples"`
}

type row struct {
	Measure measure `json:"measure"`
	Name    string  `json:"name"`
	Unit    string  `json:"unit"`
	// Values are medians.
	Values map[string]float64 `json:"values"`
	// Ratio is vkubelet's value over that of Against, which is empty if there is none.
	Against string  `json:"against,omitempty"`
	Ratio   float64 `json:"ratio,omitempty"`
	// Goal is nil if there is none, or it could not be judged.
	Goal *goal `json:"goal,omitempty"`
}

// goal is an upper limit on the ratio, or if Absolute on vkubelet's value. If Floor, it is a lower limit on the ratio.
type goal struct {
	Text     string  `json:"text"`
	Limit    float64 `json:"limit"`
	Absolute bool    `json:"absolute,omitempty"`
	Floor    bool    `json:"floor,omitempty"`
	Met      bool    `json:"met"`
}

func fraction(divisor float64) *goal {
	return &goal{Text: fmt.Sprint("1/", divisor), Limit: 1 / divisor}
}

func times(factor float64) *goal { return &goal{Text: fmt.Sprint(factor, "×"), Limit: factor} }

func atLeastTimes(factor float64) *goal {
	g := times(factor)
	g.Floor = true
	return g
}

func atMost(value float64) *goal { return &goal{Text: fmt.Sprint(value), Limit: value, Absolute: true} }

func newTable(title string, contenders []string) table {
	t := table{Title: title, Columns: contenders, Samples: map[string]samples{}}
	for _, name := range contenders {
		t.Samples[name] = samples{}
	}
	return t
}

// compare adds a row that sets vkubelet against a rival.
func (t *table) compare(m measure, name, unit, rival string, g *goal) {
	r := t.row(m, name, unit)
	r.judge(rival, r.Values[rival], g)
	t.add(r)
}

func (t *table) row(m measure, name, unit string) row {
	r := row{Measure: m, Name: name, Unit: unit, Values: map[string]float64{}}
	for contender, readings := range t.Samples {
		if len(readings[m]) > 0 {
			r.Values[contender] = median(readings[m])
		}
	}
	return r
}

// add leaves out a row for which nothing was measured.
func (t *table) add(r row) {
	if len(r.Values) > 0 {
		t.Rows = append(t.Rows, r)
	}
}

func (r *row) judge(against string, theirs float64, g *goal) {
	ours, measured := r.Values[vkubelet]
	if !measured {
		return
	}
	if theirs > 0 {
		r.Against, r.Ratio = against, ours/theirs
	}
	switch {
	case g == nil:
	case g.Absolute:
		r.Goal, g.Met = g, ours <= g.Limit
	case theirs > 0 && g.Floor:
		r.Goal, g.Met = g, r.Ratio >= g.Limit
	case theirs > 0:
		r.Goal, g.Met = g, r.Ratio <= g.Limit
	}
}

func (t *table) save(path string) error {
	text, err := json.MarshalIndent(t, "", "  ")
	if err != nil {
		return err
	}
	return os.WriteFile(path, append(text, '\n'), 0o644)
}

func median(values []float64) float64 {
	sorted := slices.Sorted(slices.Values(values))
	return (sorted[(len(sorted)-1)/2] + sorted[len(sorted)/2]) / 2
}
