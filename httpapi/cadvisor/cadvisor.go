// Package cadvisor writes a node's measurements under the names and labels of the kubelet's /metrics/cadvisor.
//
// It writes Prometheus' text format itself. A registry would build, sort and check an object for
// each of some ten thousand series at each scrape, which is most of what that costs a kubelet.
package cadvisor

import (
	"bufio"
	"io"
	"strconv"
	"time"
	"unicode/utf8"

	stats "k8s.io/kubelet/pkg/apis/stats/v1alpha1"

	"github.com/vkubelet/vkubelet/provider"
)

// Write streams the metrics, or with nil the failure to measure them. It does not modify them.
func Write(w io.Writer, metrics *provider.CgroupMetrics, now time.Time) error {
	e := &encoder{out: bufio.NewWriterSize(w, 32<<10), now: now}
	e.begin("container_scrape_error", gauge, "1 if the node could not be measured, else 0.")
	if metrics == nil {
		e.sample(provider.Measured(1), whole)
		return e.out.Flush()
	}
	e.sample(provider.Measured(0), whole)
	e.machine(metrics.Machine)

	e.cgroups = metrics.Cgroups
	e.namesOf = make([][]byte, len(e.cgroups))
	var scratch []byte
	for i := range e.cgroups {
		c := &e.cgroups[i]
		scratch = appendLabels(scratch[:0], label{"container", c.Container}, label{"id", c.ID}, label{"image", c.Image},
			label{"name", c.Name}, label{"namespace", c.Namespace}, label{"pod", c.Pod})
		e.namesOf[i] = append([]byte(nil), scratch...)
	}
	e.cpu()
	e.memory()
	e.processes()
	e.pressure("cpu", func(c *cgroup) *stats.PSIStats { return c.CPUPressure })
	e.pressure("memory", func(c *cgroup) *stats.PSIStats { return c.MemoryPressure })
	e.pressure("io", func(c *cgroup) *stats.PSIStats { return c.IOPressure })
	e.network("receive", func(i *provider.InterfaceTraffic) *provider.Traffic { return &i.Received })
	e.network("transmit", func(i *provider.InterfaceTraffic) *provider.Traffic { return &i.Transmitted })
	e.disks()
	e.fileSystems()
	return e.out.Flush()
}

type metricType string

const (
	counter metricType = "counter"
	gauge   metricType = "gauge"
)

// scale is how many of a figure's units make one of its metric's.
type scale float64

const (
	whole        scale = 1
	microseconds scale = 1e6
	nanoseconds  scale = 1e9
)

type label struct{ name, value string }

type encoder struct {
	// out keeps its first error for Flush.
	out     *bufio.Writer
	now     time.Time
	cgroups []cgroup
	// namesOf holds the labels of each of the cgroups as text, and names those of the next sample.
	namesOf [][]byte
	names   []byte

	family string
	// header is written before the family's first sample, so an empty family leaves no trace.
	header string
	line   []byte
}

func (e *encoder) begin(name string, kind metricType, help string) {
	e.family = name
	e.header = "# HELP " + name + " " + help + "\n# TYPE " + name + " " + string(kind) + "\n"
}

// each writes a family, by calling samples for each cgroup.
func (e *encoder) each(name string, kind metricType, help string, samples func(*cgroup)) {
	e.begin(name, kind, help)
	for i := range e.cgroups {
		e.names = e.namesOf[i]
		samples(&e.cgroups[i])
	}
}

func (e *encoder) plain(name string, kind metricType, help string, value func(*cgroup) figure) {
	e.each(name, kind, help, func(c *cgroup) { e.sample(value(c), whole) })
}

func (e *encoder) seconds(name, help string, value func(*cgroup) figure) {
	e.each(name, counter, help, func(c *cgroup) { e.sample(value(c), nanoseconds) })
}

// sample has no timestamp, so Prometheus ends its series as soon as a scrape lacks it.
func (e *encoder) sample(value figure, unit scale, more ...label) {
	e.sampleAt(time.Time{}, value, unit, more...)
}

func (e *encoder) sampleAt(at time.Time, value figure, unit scale, more ...label) {
	if !value.Known {
		return
	}
	line := append(append(e.line[:0], e.header...), e.family...)
	e.header = ""
	if len(e.names) > 0 {
		line = appendLabels(append(append(line, '{'), e.names...), more...)
		line[len(line)-1] = '}'
	}
	line = append(line, ' ')
	if unit == whole {
		line = strconv.AppendUint(line, value.Value, 10)
	} else {
		line = strconv.AppendFloat(line, float64(value.Value)/float64(unit), 'f', -1, 64)
	}
	if !at.IsZero() {
		line = strconv.AppendInt(append(line, ' '), at.UnixMilli(), 10)
	}
	line = append(line, '\n')
	e.line = line
	_, _ = e.out.Write(e.line)
}

// appendLabels ends each with a comma. It replaces bytes that are not UTF-8, which would fail the whole scrape.
func appendLabels(text []byte, labels ...label) []byte {
	for _, l := range labels {
		text = append(append(text, l.name...), '=', '"')
		for _, r := range l.value {
			switch r {
			case '\\', '"':
				text = append(text, '\\', byte(r))
			case '\n':
				text = append(text, '\\', 'n')
			default:
				text = utf8.AppendRune(text, r)
			}
		}
		text = append(text, '"', ',')
	}
	return text
}

func unixTime(t time.Time) figure {
	if t.Unix() <= 0 {
		return figure{}
	}
	return provider.Measured(uint64(t.Unix()))
}
