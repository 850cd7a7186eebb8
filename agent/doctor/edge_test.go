package doctor

import (
	"fmt"
	"strings"
	"testing"

	v1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/vkubelet/vkubelet/agent/config"
	"github.com/vkubelet/vkubelet/agent/offline"
	"github.com/vkubelet/vkubelet/provider/podspec"
)

type podNetwork struct{ addOn bool }

func (n podNetwork) UsesNetworkAddOn() bool { return n.addOn }
func (podNetwork) CheckNetworkAddOn() error { return nil }

func TestAFullNodesPodsAreGroupedByReason(t *testing.T) {
	store, err := offline.Inspect(t.TempDir(), config.OfflineTolerating, false)
	if err != nil {
		t.Fatal(err)
	}
	pods := make([]*v1.Pod, 110)
	for i := range pods {
		pods[i] = &v1.Pod{
			ObjectMeta: metav1.ObjectMeta{Namespace: "shop", Name: fmt.Sprintf("web-%03d", i)},
			Spec:       v1.PodSpec{RestartPolicy: v1.RestartPolicyAlways, Containers: make([]v1.Container, 1)},
		}
	}
	pods[0].Spec.RestartPolicy = v1.RestartPolicyNever
	pods[1].Spec.Containers[0].RestartPolicy = new(v1.ContainerRestartPolicyNever)
	for _, static := range pods[2:4] {
		static.UID = "0123456789abcdef0123456789abcdef"
		static.Annotations = map[string]string{podspec.SourceAnnotation: podspec.SourceFile}
	}
	pods[3].Spec.HostNetwork = true

	if why := whyNotBack(pods[2], store, podNetwork{}); why == nil || !strings.Contains(why.Error(), "no pod CIDR") {
		t.Errorf("a static pod on the bridge of a node that has never joined: %v", why)
	}

	var out strings.Builder
	d := &doctor{out: &out, counts: map[level]int{}}
	d.report(judgeOffline(pods, "pods", func(pod *v1.Pod) error { return whyNotBack(pod, store, podNetwork{addOn: true}) })...)
	text := strings.Join(strings.Fields(out.String()), " ")
	for _, want := range []string{
		"ok offline pods 1 of 110 pods would come back",
		"warn offline pods 106 of 110 pods would not come back, each because it does not tolerate node.kubernetes.io/unreachable",
		"shop/web-109 fix: tolerate",
		"never runs twice shop/web-000 shop/web-001 warn",
		"needs the API server shop/web-002 fix: give it hostNetwork",
	} {
		if !strings.Contains(text, want) {
			t.Errorf("no %q in:\n%s", want, &out)
		}
	}
	if names, lines := strings.Count(text, "shop/"), strings.Count(out.String(), "\n"); names != 109 || lines > 25 {
		t.Errorf("%d names take %d lines:\n%s", names, lines, &out)
	}
}
