package agent

import (
	"errors"
	"fmt"
	"strconv"
	"strings"

	v1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/api/resource"
	"k8s.io/apimachinery/pkg/util/validation"
)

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

// Labels are a Node's labels.
type Labels map[string]string

// UnmarshalText implements encoding.TextUnmarshaler.
func (l *Labels) UnmarshalText(text []byte) error {
	labels, err := parsePairs(string(text), func(key, value string) error {
		if len(validation.IsValidLabelValue(value)) > 0 {
			return fmt.Errorf("the value %q of %s is not a valid label value", value, key)
		}
		return nil
	})
	*l = labels
	return err
}

// Resources are a Node's extended resources.
type Resources v1.ResourceList

// UnmarshalText implements encoding.TextUnmarshaler.
func (r *Resources) UnmarshalText(text []byte) error {
	*r = Resources{}
	_, err := parsePairs(string(text), func(name, value string) error {
		domain, _, qualified := strings.Cut(name, "/")
		if !qualified || strings.HasSuffix("."+domain, ".kubernetes.io") || strings.HasPrefix(name, v1.DefaultResourceRequestsPrefix) {
			return fmt.Errorf("%s is no extended resource, whose name has a domain outside kubernetes.io", name)
		}
		count, err := resource.ParseQuantity(value)
		if _, digitErr := strconv.Atoi(value[:min(1, len(value))]); err != nil || digitErr != nil || count.MilliValue()%1000 != 0 {
			return fmt.Errorf("the count %q of %s is not a whole number", value, name)
		}
		(*r)[v1.ResourceName(name)] = count
		return nil
	})
	return err
}
