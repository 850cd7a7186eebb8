package admission

import (
	"fmt"
	"slices"

	appsv1 "k8s.io/api/apps/v1"
	batchv1 "k8s.io/api/batch/v1"
	v1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/util/json"
	"k8s.io/utils/ptr"

	"github.com/vkubelet/vkubelet/provider/podspec"
)

// workload is a pod, or an object that has a template for pods.
type workload struct {
	metav1.ObjectMeta
	// pod lacks what is added to a template's pods when they are created, such as
	// their names and the token's volume. No check refuses a pod for lack of those.
	pod *v1.Pod
	// pathHint explains how the paths in a refusal map to the object's own.
	pathHint string
}

func decode[T any](raw []byte, view func(*T) *workload) (*workload, error) {
	var object T
	if err := json.Unmarshal(escapeHugeNumbers(raw), &object); err != nil {
		return nil, err
	}
	return view(&object), nil
}

// escapeHugeNumbers escapes a digit of each number that, as a resource.Quantity, would be
// worked out for minutes. A Quantity knows no escapes, and so fails at once, while
// text that only looks like one, such as a commit hash, decodes as it would have.
func escapeHugeNumbers(raw []byte) []byte {
	const mostDigits, mostInExponent = 999, 3
	escaped, digitsLeft := make([]byte, 0, len(raw)), mostDigits
	for _, b := range raw {
		switch {
		case b == 'e', b == 'E':
			digitsLeft = mostInExponent
		case b == '+', b == '-':
		case b < '0', b > '9':
			digitsLeft = mostDigits
		case digitsLeft > 0:
			digitsLeft--
		default:
			escaped, digitsLeft = append(escaped, `\u003`...), mostDigits
		}
		escaped = append(escaped, b)
	}
	return escaped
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
	return &workload{ObjectMeta: meta, pod: &v1.Pod{ObjectMeta: template.ObjectMeta, Spec: template.Spec}, pathHint: "paths are within " + path}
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
		w.pathHint += fmt.Sprintf(", and spec.volumes[%d] stands for volumeClaimTemplates[%d]", at, i)
	}
	return w
}

// isWrittenByUser reports whether someone is there to read a refusal. A controller would
// only try again, and meanwhile neglect its other pods.
func (w *workload) isWrittenByUser() bool {
	_, mirror := w.Annotations[v1.MirrorPodAnnotationKey]
	return !mirror && w.DeletionTimestamp == nil && metav1.GetControllerOfNoCopy(w) == nil
}

// maxParts bounds the work of checks that compare a pod's parts with each other.
const maxParts = 500

func countParts(pod *v1.Pod) int {
	count := len(pod.Spec.Volumes)
	for _, container := range podspec.Containers(pod) {
		count += 1 + len(container.VolumeMounts)
	}
	return count
}
