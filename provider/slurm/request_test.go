package slurm

import (
	"fmt"
	"strings"
	"testing"
	"time"

	"github.com/google/go-cmp/cmp"
	v1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"sigs.k8s.io/yaml"

	"github.com/vkubelet/vkubelet/provider/podspec"
	"github.com/vkubelet/vkubelet/provider/slurm/batch"
)

func requestingPod(t *testing.T, annotations, spec string) *v1.Pod {
	t.Helper()
	pod := &v1.Pod{}
	annotations = strings.ReplaceAll(annotations, "~", annotationPrefix)
	if err := yaml.UnmarshalStrict(fmt.Appendf(nil, "{metadata: {namespace: ns, name: p, annotations: {%s}}, spec: {%s}}", annotations, spec), pod); err != nil {
		t.Fatal(err)
	}
	return pod
}

func TestRequestHasThePodsEffectiveResources(t *testing.T) {
	t.Parallel()
	const one = jobOverheadMiB + containerOverheadMiB
	for spec, want := range map[string]batch.Request{
		`containers: [{}], overhead: {memory: 1Mi}`:                                        {},
		`containers: [{resources: {limits: {memory: 0}}}]`:                                 {},
		`containers: [{resources: {requests: {cpu: 1m, memory: 1}}}]`:                      {CPUs: 1, MemoryMiB: 1 + one},
		`containers: [{resources: {limits: {cpu: 1e9, memory: 7Ei}}}]`:                     {CPUs: 32767, MemoryMiB: 1<<30 + one},
		`containers: [{resources: {limits: {nvidia.com/gpu: 2}}}]`:                         {GPUs: 2},
		`containers: [{resources: {limits: {memory: 1Gi}}}], overhead: {memory: 6Mi}`:      {MemoryMiB: 1030 + one},
		`containers: [{}], resources: {requests: {cpu: 2, memory: 1Mi}, limits: {cpu: 3}}`: {CPUs: 3, MemoryMiB: 1 + one},
		`containers: [{resources: {limits: {cpu: 4}}}], resources: {requests: {cpu: 1}}`:   {CPUs: 4},
		`initContainers: [{restartPolicy: Always, resources: {requests: {cpu: 500m, memory: 10Mi}}}, {resources: {limits: {memory: 500Mi}}}],
		 containers: [{resources: {requests: {cpu: 100m, memory: 1Mi}, limits: {cpu: 1, memory: 100Mi}}}, {resources: {requests: {cpu: 600m}}}]`: {CPUs: 3, MemoryMiB: 510 + one + 2*containerOverheadMiB},
	} {
		pod := requestingPod(t, "", strings.Join(strings.Fields(spec), " "))
		before := pod.DeepCopy()
		got, err := new(Settings).request(pod, nil)
		want.Name, want.DefaultTimeLimit = "ns/p", true
		if diff := cmp.Diff(want, got) + cmp.Diff(before, pod); diff != "" || err != nil {
			t.Errorf("%s: %v\n%s", spec, err, diff)
		}
	}
}

func TestRequestChoosesWithinTheSettings(t *testing.T) {
	t.Parallel()
	partitions := batch.Partitions{
		{Name: "cpu", Default: true, DefaultTime: time.Hour, MaxTime: 10 * time.Hour},
		{Name: "debug", MaxTime: 30 * time.Minute},
		{Name: "long"},
	}
	open := &Settings{AllowedPartitions: []string{"debug", "long"}}
	bounded := &Settings{
		Account: "lab", AllowedPartitions: []string{"debug"}, AllowedAccounts: []string{"grant"}, AllowedQOS: []string{"high"},
		TimeLimit: batch.TimeLimit(2 * time.Hour), MaxTimeLimit: batch.TimeLimit(24 * time.Hour),
	}
	for _, c := range []struct {
		settings                *Settings
		annotations, spec, want string
	}{
		{open, `~partition: ""`, ``, "// 1h0m0s"},
		{open, `~partition: debug`, ``, "debug// 30m0s"},
		{open, `~partition: long`, ``, "long// 0s"},
		{open, `~time-limit: "10:00:00"`, ``, "// 10h0m0s"},
		{open, `~time-limit: 11h`, ``, "time-limit]: the partition cpu allows 10h at most"},
		{open, `~qos: high`, ``, "qos]: this node lets no pod choose, as VKUBELET_SLURM_ALLOWED_QOS is not set"},
		{bounded, ``, ``, "/lab/ 2h0m0s"},
		{bounded, `~partition: debug, ~account: " Grant ", ~qos: high`, ``, "debug/grant/high 30m0s"},
		{bounded, `~time-limit: 1-0, ~account: lab`, ``, "/lab/ 24h0m0s"},
		{bounded, `~time-limit: 25h`, ``, "time-limit]: this node allows 24h at most"},
		{bounded, `~time-limit: "0"`, ``, "time-limit]: a time limit must be more than zero"},
		{bounded, `~account: "lab --uid=0"`, ``, "account]: this node allows only lab, grant"},
		{bounded, `~partitions: debug`, ``, "metadata.annotations[slurm.virtual-kubelet.io/partitions]: the annotations under"},
		{bounded, ``, `containers: [{resources: {limits: {amd.com/gpu: 1}}}]`, "spec.containers[0].resources.limits[amd.com/gpu]: "},
		// The pod was admitted an hour ago, and has 30 seconds of grace.
		{bounded, ``, `activeDeadlineSeconds: 4200`, "/lab/ 12m0s"},
		{bounded, ``, `activeDeadlineSeconds: 1`, "/lab/ 2m0s"},
		{bounded, ``, `activeDeadlineSeconds: 86400`, "/lab/ 2h0m0s"},
		{open, `~partition: long`, `activeDeadlineSeconds: 4200`, "long// 12m0s"},
		{open, `~partition: long`, `activeDeadlineSeconds: 2147483647`, "long// 0s"},
	} {
		pod := requestingPod(t, c.annotations, c.spec)
		pod.Status.StartTime = &metav1.Time{Time: time.Now().Add(-time.Hour)}
		var refusals podspec.Refusals
		c.settings.refuseRequest(pod, &refusals)
		request, err := c.settings.request(pod, partitions)
		got := fmt.Sprintf("%s/%s/%s %s", request.Partition, request.Account, request.QOS, request.TimeLimit)
		if err = refusals.Join(err); err == nil && got != c.want || err != nil && !strings.Contains(err.Error(), c.want) {
			t.Errorf("{%s} {%s}: want %q, got %q, %v", c.annotations, c.spec, c.want, got, err)
		}
	}
}
