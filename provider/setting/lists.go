package setting

import (
	"errors"
	"fmt"
	"strings"

	"k8s.io/apimachinery/pkg/util/validation"
)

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
