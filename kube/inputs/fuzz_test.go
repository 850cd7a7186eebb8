package inputs

import (
	"strconv"
	"strings"
	"testing"

	v1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/api/resource"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
)

func FuzzFieldPath(f *testing.F) {
	f.Add("example.com/a", "two\nlines \"quoted\"")
	f.Add("a']['b", "")
	f.Fuzz(func(t *testing.T, key, value string) {
		d := downwardAPI{pod: &v1.Pod{ObjectMeta: metav1.ObjectMeta{Labels: map[string]string{key: value}}}}
		for path, want := range map[string]string{"metadata.labels['" + key + "']": value, "metadata.annotations['" + key + "']": ""} {
			if got, err := d.field(path); got != want || err != nil {
				t.Errorf("%q gives %q, %v; want %q", path, got, err, want)
			}
		}
		if got, err := d.field("metadata.name['" + key + "']"); err == nil {
			t.Errorf("a subscript of the name gives %q", got)
		}
		all, _ := d.field("metadata.labels")
		quoted := strings.TrimPrefix(all, key+"=")
		if got, err := strconv.Unquote(quoted); got != value || err != nil || strings.Contains(quoted, "\n") {
			t.Errorf("%q is listed as %q", value, all)
		}
	})
}

func FuzzResourceField(f *testing.F) {
	f.Add("requests.cpu", uint32(1500), uint32(1))
	f.Add("requests.memory", uint32(1<<20+1), uint32(1<<20))
	f.Add("requests.memory.x", uint32(1), uint32(0))
	f.Fuzz(func(t *testing.T, path string, amount, divisor uint32) {
		if strings.HasPrefix(path, "limits.") {
			return // these fall back on the node
		}
		quantity := *resource.NewQuantity(int64(amount), resource.DecimalSI)
		container := &v1.Container{Resources: v1.ResourceRequirements{Requests: v1.ResourceList{
			v1.ResourceName(strings.TrimPrefix(path, "requests.")): quantity,
		}}}
		got, err := downwardAPI{}.resource(&v1.ResourceFieldSelector{Resource: path, Divisor: *resource.NewQuantity(int64(divisor), resource.DecimalSI)}, container)
		known := path == "requests.cpu" || path == "requests.memory" || path == "requests.ephemeral-storage" || strings.HasPrefix(path, "requests.hugepages-")
		unit := max(int64(divisor), 1)
		if want := strconv.FormatInt((int64(amount)+unit-1)/unit, 10); known != (err == nil) || known && got != want {
			t.Errorf("%s of %d by %d gives %q, %v; want %s", path, amount, divisor, got, err, want)
		}
	})
}
