package e2e

import (
	"context"
	"errors"
	"fmt"
	"regexp"
	"strings"
	"testing"

	v1 "k8s.io/api/core/v1"

	"github.com/vkubelet/vkubelet/e2e/expect"
	"github.com/vkubelet/vkubelet/e2e/harness"
)

func TestKubeletMetricsFollowThePods(t *testing.T) {
	t.Parallel()
	n := harness.StartNode(t)
	n.SetConfigMap("present", map[string]string{"key": "value"})

	// Its first run fails one liveness probe, and its second passes them all.
	probed := n.Pod("probed", "echo hello; "+harness.Idle)
	probed.Spec.RestartPolicy = v1.RestartPolicyAlways
	harness.MainOf(probed).LivenessProbe = probe(v1.ProbeHandler{Exec: harness.Hook(`test -e "$SCRATCH/failed" || { note failed once; exit 1; }`).Exec}, 1)
	harness.Mount(probed, "present", harness.ConfigMapVolume("present"))
	stuck := n.Pod("stuck", harness.Idle)
	harness.Mount(stuck, "present", harness.ConfigMapVolume("present"))
	harness.Mount(stuck, "absent", harness.ConfigMapVolume("absent"))
	probed, stuck = n.Create(probed), n.Create(stuck)

	labels := fmt.Sprintf(`\{container="main",namespace=%q,pod="probed",`, n.Name)
	tries := fmt.Sprintf(`prober_probe_total%spod_uid=%q,probe_type="Liveness",result=`, labels, probed.UID)
	n.AwaitSamples("/metrics/probes", tries+`"failed"\} 1`, tries+`"successful"\} \d+`,
		`prober_probe_duration_seconds_bucket`+labels+`probe_type="Liveness",le="\+Inf"\} [1-9]\d*`)

	const configMaps = `volume_manager_total_volumes\{plugin_name="kubernetes.io/configmap",state=`
	steady := []string{
		`kubelet_running_pods 1`, `kubelet_running_containers\{container_state="running"\} 1`,
		configMaps + `"desired_state_of_world"\} 3`, configMaps + `"actual_state_of_world"\} 2`,
		`kubelet_container_log_filesystem_used_bytes` + labels + `uid=".+"\} [1-9]\d*`,
	}
	page := n.AwaitSamples("/metrics", append(steady,
		`kubelet_node_name\{node="`+n.Name+`"\} 1`,
		`kubernetes_build_info\{.*git_version="`+regexp.QuoteMeta(n.Object().Status.NodeInfo.KubeletVersion)+`".*\} 1`,
		`kubelet_pod_start_duration_seconds_count 1`,
		`kubelet_pod_worker_duration_seconds_count\{operation_type="create"\} 2`,
		`kubelet_runtime_operations_total\{operation_type="start_container"\} 2`,
		`kubelet_runtime_operations_errors_total\{operation_type="start_container"\} 0`,
		`storage_operation_duration_seconds_count\{.*status="fail-unknown",volume_plugin="kubernetes.io/configmap"\} [1-9]\d*`,
		`kubelet_evictions\{eviction_signal="emptydirfs.limit"\} 0`,
		`rest_client_requests_total\{code="201",host=".+",method="POST"\} [1-9]\d*`,
		`rest_client_request_duration_seconds_count\{host=".+",verb="PATCH"\} [1-9]\d*`,
		`go_goroutines \d+`)...)
	expect.Lacks(t, "the metrics of a node that renews no certificate", page, "\nvkubelet_", "kubelet_certificate_manager")
	n.AwaitSamples("/metrics/slis", `kubernetes_healthcheck\{name="pods",type="healthz"\} 1`)

	t.Log("adopted pods are counted, but not as started")
	n.Crash()
	n.Start()
	expect.Lacks(t, "the metrics", n.AwaitSamples("/metrics", steady...), "kubelet_pod_start_duration_seconds")

	t.Log("a pod's series go with it")
	n.Delete(probed)
	n.Delete(stuck)
	expect.Eventually(t, "the pods' series to go", func(context.Context) error {
		if pages := n.Fetch("/metrics") + n.Fetch("/metrics/probes"); strings.Contains(pages, "probed") || strings.Contains(pages, "volume_manager_total_volumes") {
			return errors.New(pages)
		}
		return nil
	})
}
