package local

import (
	"encoding/json"
	"fmt"
	"io"
	"slices"
	"strings"
	"text/tabwriter"
	"unicode"

	"github.com/spf13/pflag"
	"sigs.k8s.io/yaml"
)

// format is a value of --output. The zero value is the plain table.
type format string

const (
	formatJSON format = "json"
	formatName format = "name"
	formatWide format = "wide"
	formatYAML format = "yaml"
)

func formats() []string {
	return []string{string(formatJSON), string(formatName), string(formatWide), string(formatYAML)}
}

func (f *format) String() string { return string(*f) }
func (f *format) Type() string   { return "format" }

func (f *format) Set(value string) error {
	value = strings.ToLower(value)
	if value != "" && !slices.Contains(formats(), value) {
		return fmt.Errorf("allowed: %s", strings.Join(formats(), ", "))
	}
	*f = format(value)
	return nil
}

// output holds the flags of a command that lists things.
type output struct {
	format    format
	noHeaders bool
}

func (o *output) define(flags *pflag.FlagSet) {
	flags.VarP(&o.format, "output", "o", "one of "+strings.Join(formats(), ", "))
	flags.BoolVar(&o.noHeaders, "no-headers", false, "leave out the table's first line")
}

func (o *output) isDocument() bool { return o.format == formatJSON || o.format == formatYAML }

func writeDocument[T any](w io.Writer, f format, value T) error {
	if f == formatYAML {
		text, err := yaml.Marshal(value)
		if err == nil {
			_, err = w.Write(text)
		}
		return err
	}
	encoder := json.NewEncoder(w)
	encoder.SetIndent("", "    ")
	return encoder.Encode(value)
}

// writeTable spaces its columns as kubectl does.
func (o *output) writeTable(w io.Writer, header []string, rows [][]string) error {
	if !o.noHeaders && o.format != formatName {
		rows = slices.Insert(rows, 0, header)
	}
	table := tabwriter.NewWriter(w, 6, 4, 3, ' ', 0)
	for _, row := range rows {
		for i, cell := range row {
			row[i] = printable(cell)
		}
		fmt.Fprintln(table, strings.Join(row, "\t"))
	}
	return table.Flush()
}

// printable keeps text from a backend or a manifest on one line, and from controlling the terminal.
func printable(text string) string {
	return strings.Map(func(r rune) rune {
		if unicode.IsControl(r) {
			return ' '
		}
		return r
	}, text)
}

const none = "<none>"

// humanBytes has the binary units of Kubernetes' quantities.
func humanBytes(bytes int64) string {
	if bytes < 1<<10 {
		return fmt.Sprintf("%dB", bytes)
	}
	size, units := float64(bytes)/(1<<10), "KMGT"
	for size >= 1<<10 && len(units) > 1 {
		size /= 1 << 10
		units = units[1:]
	}
	return fmt.Sprintf("%.1f%ciB", size, units[0])
}
