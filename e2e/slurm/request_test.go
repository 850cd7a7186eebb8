package slurm

import (
	"context"
	"errors"
	"strings"
	"testing"

	v1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/api/resource"

	"github.com/vkubelet/vkubelet/e2e/expect"
	"github.com/vkubelet/vkubelet/e2e/harness"
	"github.com/vkubelet/vkubelet/e2e/slurmsite"
)

func TestJobAsksForWhatThePodDoes(t *testing.T) {
	t.Parallel()
	// sbatch would make an array of each job, and squeue would list none.
	n := startNode(t, "VKUBELET_SLURM_ALLOWED_PARTITIONS="+slurmsite.ShortPartition, "VKUBELET_SLURM_TIME_LIMIT=1:00:00",
		"SBATCH_ARRAY_INX=1-3", "SQUEUE_NAMES=other")
	n.Kubectl("wait", "node/"+n.Name, `--for=jsonpath={.status.capacity.nvidia\.com/gpu}=2`)
	expect.Equal(t, "the Node's capacity", n.Kubectl("get", "node", n.Name, "--output=jsonpath={.status.capacity.cpu} {.status.capacity.memory}"), "128 256Gi")

	pod := n.pod("sized", idle)
	pod.Annotations = map[string]string{"slurm.virtual-kubelet.io/partition": slurmsite.ShortPartition, "slurm.virtual-kubelet.io/time-limit": "7m"}
	harness.MainOf(pod).Resources.Limits = v1.ResourceList{v1.ResourceCPU: resource.MustParse("1500m"), v1.ResourceMemory: resource.MustParse("100Mi")}
	pod = n.Await(n.Create(pod), "be Ready", harness.Ready)

	job := runAs(t, slurmsite.User(), "scontrol", "show", "job", n.awaitJob(pod).id)
	job = strings.Join(strings.Fields(job), " ") + " "
	expect.Contains(t, "the job", job, "JobName="+n.Name+"/sized ", "Partition=short ", "TimeLimit=00:07:00 ", "Requeue=0 ",
		"NumNodes=1 ", "NumTasks=1 ", "CPUs/Task=2 ", "MinMemoryNode=228M ")
	expect.Lacks(t, "the job", job, "ArrayJobId")
}

// The wrapper does what Slurm does under a QOS with a MaxWall of half an hour.
func TestUnchosenTimeLimitSuitsTheQOSAndThePartition(t *testing.T) {
	t.Parallel()
	n := newNode(t, "VKUBELET_SLURM_ALLOWED_PARTITIONS="+slurmsite.ShortPartition)
	n.wrap("sbatch", `case "$*" in *--time=*) set -- --hold "$@" ;; *) set -- --time=30 "$@" ;; esac`)
	n.Start()
	short, distant, near := n.pod("short", idle), n.pod("distant", idle), n.pod("near", idle)
	short.Annotations = map[string]string{"slurm.virtual-kubelet.io/partition": slurmsite.ShortPartition}
	distant.Spec.ActiveDeadlineSeconds = new(int64(7200))
	near.Spec.ActiveDeadlineSeconds = new(int64(900))
	near.Spec.TerminationGracePeriodSeconds = new(int64(59))
	for want, pod := range map[string]*v1.Pod{"10:00": short, "30:00": distant, "17:00": near} {
		id := n.awaitJob(n.Run(pod)).id
		expect.Eventually(t, "pod "+pod.Name+" to have the limit "+want, func(context.Context) error {
			if limit := runAs(t, slurmsite.User(), "squeue", "--noheader", "--format=%l", "--jobs="+id); limit != want {
				return errors.New("it has " + limit)
			}
			return nil
		})
	}
}
