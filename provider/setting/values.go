package setting

import (
	"errors"
	"fmt"
	"math"
	"path/filepath"
	"regexp"
	"strconv"
	"strings"
	"time"

	"k8s.io/apimachinery/pkg/api/resource"
	"k8s.io/apimachinery/pkg/util/validation"
)

// The parsers' errors say what is wrong; the loader adds the variable, the value
// and what is allowed.

// ParseBool reads true or false as a field of type bool does.
func ParseBool(text string) (bool, error) {
	switch strings.ToLower(text) {
	case "true", "yes", "on", "1":
		return true, nil
	case "false", "no", "off", "0":
		return false, nil
	}
	return false, errors.New("neither true nor false")
}

func parseInt(text string) (int, error) {
	n, err := strconv.ParseInt(text, 10, 32)
	if errors.Is(err, strconv.ErrRange) {
		return 0, errors.New("out of range")
	}
	if err != nil {
		return 0, errors.New("not a whole number")
	}
	return int(n), nil
}

func parseDuration(text string) (time.Duration, error) {
	d, err := time.ParseDuration(strings.ToLower(joinUnit(text)))
	if err == nil {
		return d, nil
	}
	if _, err := strconv.ParseFloat(text, 64); err == nil {
		return 0, errors.New("it needs a unit, as in " + text + "s")
	}
	return 0, errors.New("not a duration")
}

// joinUnit drops the spaces next to a unit, as in "8 Gi", but not those between digits.
func joinUnit(text string) string {
	return regexp.MustCompile(`\s*([A-Za-z]+)\s*`).ReplaceAllString(text, "$1")
}

// Bytes is a size, written as a Kubernetes quantity.
type Bytes int64

// UnmarshalText implements encoding.TextUnmarshaler.
func (b *Bytes) UnmarshalText(text []byte) error {
	size := joinUnit(string(text))
	if number, ok := strings.CutSuffix(size, "m"); ok {
		return errors.New("m means thousandths of a byte, so write " + number + "Mi")
	}
	// GiB can only mean Gi, while GB is used for both G and Gi.
	size = strings.Replace(size, "iB", "i", 1)
	if !regexp.MustCompile(`^\d+(\.\d+)?([KMGTP]i|[kMGTP])?$`).MatchString(size) {
		return errors.New("not a size in Kubernetes' units")
	}
	quantity, err := resource.ParseQuantity(size)
	if err != nil || quantity.CmpInt64(math.MaxInt64/1000) > 0 {
		return errors.New("too large")
	}
	*b = Bytes(quantity.Value())
	return nil
}

func (b Bytes) String() string { return resource.NewQuantity(int64(b), resource.BinarySI).String() }

// MilliCPU counts thousandths of a core.
type MilliCPU int64

// UnmarshalText implements encoding.TextUnmarshaler.
func (m *MilliCPU) UnmarshalText(text []byte) error {
	cores := joinUnit(string(text))
	if !regexp.MustCompile(`^(\d{1,9}m|\d{1,9}(\.\d{1,3})?|\.\d{1,3})$`).MatchString(cores) {
		return errors.New("not a number of cores")
	}
	quantity, err := resource.ParseQuantity(cores)
	*m = MilliCPU(quantity.MilliValue())
	return err
}

func (m MilliCPU) String() string {
	return resource.NewMilliQuantity(int64(m), resource.DecimalSI).String()
}

// Path is an absolute path. A relative one starts at the working directory.
type Path string

// UnmarshalText implements encoding.TextUnmarshaler.
func (p *Path) UnmarshalText(text []byte) error {
	if strings.IndexAny(string(text), `~$%"'`) == 0 {
		return fmt.Errorf("no shell reads this value, so spell the path out without the %c", text[0])
	}
	path, err := filepath.Abs(string(text))
	*p = Path(path)
	return err
}

// PathList holds absolute paths, written with colons between them.
type PathList []string

// UnmarshalText implements encoding.TextUnmarshaler.
func (l *PathList) UnmarshalText(text []byte) error {
	for _, entry := range splitPaths(string(text)) {
		var path Path
		if err := path.UnmarshalText([]byte(entry)); err != nil {
			return err
		}
		*l = append(*l, string(path))
	}
	return nil
}

func (l PathList) String() string { return strings.Join(l, ":") }

// FolderList holds absolute paths, written with commas or colons between them.
type FolderList []string

// UnmarshalText implements encoding.TextUnmarshaler.
func (l *FolderList) UnmarshalText(text []byte) error {
	if strings.Contains(string(text), " /") || strings.Contains(string(text), ";") {
		return errors.New("this looks like several paths with something else between them")
	}
	return (*PathList)(l).UnmarshalText(text)
}

// SearchPath is a value for PATH.
type SearchPath string

// UnmarshalText implements encoding.TextUnmarshaler.
func (p *SearchPath) UnmarshalText(text []byte) error {
	dirs := splitPaths(string(text))
	for _, dir := range dirs {
		if !filepath.IsAbs(dir) || strings.Contains(dir, ",/") || strings.Contains(dir, ";/") {
			return fmt.Errorf("%q is not one absolute path", dir)
		}
	}
	*p = SearchPath(strings.Join(dirs, ":"))
	return nil
}

func splitPaths(list string) (paths []string) {
	for path := range strings.SplitSeq(list, ":") {
		if path = strings.TrimSpace(path); path != "" {
			paths = append(paths, path)
		}
	}
	return paths
}

// ParseList reads items joined by commas, and stops at the first that is wrong. It is for
// UnmarshalText methods. The error of parse follows the item, as in "is not a colour".
func ParseList[T any](text []byte, parse func(item string) (T, error)) ([]T, error) {
	var list []T
	for item := range strings.SplitSeq(string(text), ",") {
		if item = strings.TrimSpace(item); item == "" {
			continue
		}
		parsed, err := parse(item)
		if err != nil {
			return nil, fmt.Errorf("%s %w", Quote(item), err)
		}
		list = append(list, parsed)
	}
	return list, nil
}

// ParsePairs reads "key=value,key=value", and reports every pair that is wrong.
func ParsePairs(text string, check func(key, value string) error) (map[string]string, error) {
	pairs := map[string]string{}
	var problems []string
	for pair := range strings.SplitSeq(text, ",") {
		if pair = strings.TrimSpace(pair); pair == "" {
			continue
		}
		key, value, paired := strings.Cut(pair, "=")
		key, value = tidy(key), tidy(value)
		earlier, repeated := pairs[key]
		var err error
		switch {
		case !paired:
			err = fmt.Errorf("%q has no equals sign", pair)
		case len(validation.IsQualifiedName(key)) > 0:
			err = fmt.Errorf("%q is not a valid key", key)
		case repeated && earlier != value:
			err = fmt.Errorf("%s has two values", key)
		default:
			pairs[key] = value
			err = check(key, value)
		}
		if err != nil {
			problems = append(problems, err.Error())
		}
	}
	if problems != nil {
		return nil, errors.New(strings.Join(problems, ", and "))
	}
	return pairs, nil
}

// LabelValue is the value of a label or a taint.
type LabelValue string

// UnmarshalText implements encoding.TextUnmarshaler.
func (v *LabelValue) UnmarshalText(text []byte) error {
	if len(validation.IsValidLabelValue(string(text))) > 0 {
		return errors.New("not a valid label value")
	}
	*v = LabelValue(text)
	return nil
}

// Labels are written as key=value pairs joined by commas.
type Labels map[string]string

// UnmarshalText implements encoding.TextUnmarshaler.
func (l *Labels) UnmarshalText(text []byte) error {
	labels, err := ParsePairs(string(text), func(key, value string) error {
		if len(validation.IsValidLabelValue(value)) > 0 {
			return fmt.Errorf("the value %q of %s is not a valid label value", value, key)
		}
		return nil
	})
	*l = labels
	return err
}
