package node

import (
	"log/slog"
	"strconv"
	"testing"
	"testing/synctest"
	"time"

	v1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/client-go/kubernetes/fake"
)

func TestManyNodesAreTakenOverInOneWait(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		client := fake.NewSimpleClientset()
		var options []Options
		var nodes []*v1.Node
		for i := range 3 * parallelSteps {
			settings := sample().Settings
			settings.Name = "edge-" + strconv.Itoa(i)
			options = append(options, Options{Settings: settings, Client: client, Log: slog.New(slog.DiscardHandler), Changed: func() {}})
			node, err := client.CoreV1().Nodes().Create(t.Context(), &v1.Node{
				ObjectMeta: metav1.ObjectMeta{Name: settings.Name, Annotations: map[string]string{agentAnnotation: "another"}},
				Status:     v1.NodeStatus{Conditions: []v1.NodeCondition{{Type: v1.NodeReady, Status: v1.ConditionTrue}}},
			}, metav1.CreateOptions{})
			same(t, "error", nil, err)
			nodes = append(nodes, node)
		}
		group := NewGroup(client, options)
		for _, node := range nodes {
			group.changed(nil, node)
		}
		began := time.Now()
		same(t, "error", nil, group.Claim(t.Context()))
		same(t, "Leases waited out", 1, int(time.Since(began)/leaseDuration))
	})
}
