package admission

import (
	"bytes"
	"errors"
	"fmt"
	"slices"
	"strconv"
	"strings"
	"unicode"

	appsv1 "k8s.io/api/apps/v1"
	batchv1 "k8s.io/api/batch/v1"
	v1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/util/json"
	"k8s.io/utils/ptr"
)

// workload is a pod, or an object that has a template for pods.
type workload struct {
	metav1.ObjectMeta
	// pod lacks what is added to a template's pods when they are created, such as
	// their names and the token's volume. No check refuses a pod for lack of those.
	pod *v1.Pod
	// legend leads from a refusal's paths to the object's own.
	legend string
}

func decode[T any](raw []byte, view func(*T) *workload) (*workload, error) {
	if hasVastNumber(raw) {
		return nil, errors.New("a number has too many digits or too great an exponent")
	}
	var object T
	if err := json.Unmarshal(raw, &object); err != nil {
		return nil, err
	}
	return view(&object), nil
}

// hasVastNumber finds what, as a resource.Quantity, would be worked out digit by digit
// for minutes. A short commit hash such as 12e45678 is no such number.
func hasVastNumber(raw []byte) bool {
	const most, mostInInt64 = 999, 16
	for word := range bytes.FieldsFuncSeq(raw, func(r rune) bool { return unicode.IsSpace(r) || strings.ContainsRune(`",:}`, r) }) {
		suffix := bytes.TrimLeft(word, "+-.0123456789")
		digits := len(word) - len(suffix)
		var exponent int64
		if len(suffix) > 0 && (suffix[0] == 'e' || suffix[0] == 'E') {
			if parsed, err := strconv.ParseInt(string(suffix[1:]), 10, 64); err == nil {
				exponent = parsed
			}
		}
		if digits > most || exponent < -most || exponent > most && digits > mostInInt64 || exponent > 1e9 {
			return true
		}
	}
	return false
}

func decodeWorkload(kind metav1.GroupVersionKind, raw []byte) (*workload, error) {
	const path = "spec.template"
	switch kind.Group + "/" + kind.Version + " " + kind.Kind {
	case "/v1 Pod":
		return decode(raw, func(o *v1.Pod) *workload { return &workload{ObjectMeta: o.ObjectMeta, pod: o} })
	case "/v1 ReplicationController":
		return decode(raw, func(o *v1.ReplicationController) *workload {
			return templated(o.ObjectMeta, ptr.Deref(o.Spec.Template, v1.PodTemplateSpec{}), path)
		})
	case "apps/v1 Deployment":
		return decode(raw, func(o *appsv1.Deployment) *workload { return templated(o.ObjectMeta, o.Spec.Template, path) })
	case "apps/v1 ReplicaSet":
		return decode(raw, func(o *appsv1.ReplicaSet) *workload { return templated(o.ObjectMeta, o.Spec.Template, path) })
	case "apps/v1 DaemonSet":
		return decode(raw, func(o *appsv1.DaemonSet) *workload { return templated(o.ObjectMeta, o.Spec.Template, path) })
	case "apps/v1 StatefulSet":
		return decode(raw, func(o *appsv1.StatefulSet) *workload {
			return templated(o.ObjectMeta, o.Spec.Template, path).asMemberOf(&o.Spec)
		})
	case "batch/v1 Job":
		return decode(raw, func(o *batchv1.Job) *workload { return templated(o.ObjectMeta, o.Spec.Template, path) })
	case "batch/v1 CronJob":
		return decode(raw, func(o *batchv1.CronJob) *workload {
			return templated(o.ObjectMeta, o.Spec.JobTemplate.Spec.Template, "spec.jobTemplate."+path)
		})
	}
	return nil, fmt.Errorf("the kind %.100q is neither a pod nor a workload", kind.String())
}

func templated(meta metav1.ObjectMeta, template v1.PodTemplateSpec, path string) *workload {
	return &workload{ObjectMeta: meta, pod: &v1.Pod{ObjectMeta: template.ObjectMeta, Spec: template.Spec}, legend: "paths are within " + path}
}

// asMemberOf adds what a StatefulSet gives each pod. Unlike its controller, it keeps
// the template's volumes at their indexes.
func (w *workload) asMemberOf(set *appsv1.StatefulSetSpec) *workload {
	spec := &w.pod.Spec
	spec.Subdomain = set.ServiceName
	for i, claim := range set.VolumeClaimTemplates[:min(len(set.VolumeClaimTemplates), maxParts+1)] {
		at := slices.IndexFunc(spec.Volumes, func(volume v1.Volume) bool { return volume.Name == claim.Name })
		if at < 0 {
			at, spec.Volumes = len(spec.Volumes), append(spec.Volumes, v1.Volume{Name: claim.Name})
		}
		spec.Volumes[at].VolumeSource = v1.VolumeSource{PersistentVolumeClaim: &v1.PersistentVolumeClaimVolumeSource{ClaimName: claim.Name}}
		w.legend += fmt.Sprintf(", and spec.volumes[%d] stands for volumeClaimTemplates[%d]", at, i)
	}
	return w
}

// isUsers reports whether someone is there to read a refusal. A controller would
// only try again, and meanwhile neglect its other pods.
func (w *workload) isUsers() bool {
	_, mirror := w.Annotations[v1.MirrorPodAnnotationKey]
	return !mirror && w.DeletionTimestamp == nil && metav1.GetControllerOfNoCopy(w) == nil
}

// maxParts bounds the work of checks that compare a pod's parts with each other.
const maxParts = 500

func countParts(spec *v1.PodSpec) int {
	count := len(spec.Volumes)
	for _, container := range slices.Concat(spec.InitContainers, spec.Containers) {
		count += 1 + len(container.VolumeMounts)
	}
	for _, container := range spec.EphemeralContainers {
		count += 1 + len(container.VolumeMounts)
	}
	return count
}
