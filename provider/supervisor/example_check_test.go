package supervisor_test

import (
	"context"
	"fmt"
	"log"
	"os"

	v1 "k8s.io/api/core/v1"

	"github.com/vkubelet/vkubelet/provider"
	"github.com/vkubelet/vkubelet/provider/supervisor"
)

// A pod that needs what the runtime lacks is refused. This runtime is no Executor.
func ExampleSupervisor_Check() {
	dir, err := os.MkdirTemp("", "supervisor")
	if err != nil {
		log.Panic(err)
	}
	defer os.RemoveAll(dir)
	pods, err := supervisor.Open(context.Background(), provider.Host{StateDir: dir}, supervisor.Config{Name: "exec", Runtime: newExecRuntime()})
	if err != nil {
		log.Panic(err)
	}

	fmt.Println(pods.Check(&v1.Pod{Spec: v1.PodSpec{Containers: []v1.Container{{
		Name:          "main",
		LivenessProbe: &v1.Probe{ProbeHandler: v1.ProbeHandler{Exec: &v1.ExecAction{Command: []string{"true"}}}},
	}}}}))
	// Output:
	// spec.containers[0].livenessProbe.exec: this provider does not support it
}
