package setting

import (
	"errors"
	"math"
	"regexp"
	"strconv"
	"strings"
	"time"

	"k8s.io/apimachinery/pkg/api/resource"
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
