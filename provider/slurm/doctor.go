package slurm

import (
	"context"
	"errors"
	"fmt"
	"os/exec"
	"regexp"
	"runtime"
	"runtime/debug"
	"slices"
	"strings"
	"time"

	"github.com/shirou/gopsutil/v4/disk"
	v1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/util/version"

	"github.com/vkubelet/vkubelet/provider"
	"github.com/vkubelet/vkubelet/provider/slurm/batch"
	"github.com/vkubelet/vkubelet/provider/slurm/egress"
	"github.com/vkubelet/vkubelet/provider/slurm/spool"
)

const (
	// oldestApptainer is the first that has every option which a container needs.
	oldestApptainer = "1.2"
	// versionTimeout leaves doctor the time for its other questions.
	versionTimeout = 3 * time.Second
	// leastSharedSpace is about what this program's copy and one small image take.
	leastSharedSpace = 256 << 20
)

// CheckHost implements provider.HostChecker.
func (s *Settings) CheckHost() error {
	if runtime.GOOS != "linux" {
		return fmt.Errorf("the slurm provider needs Linux: %w", provider.Fix("run the agent on a login node of the Slurm cluster"))
	}
	problems := []error{checkCommands(batch.NewClient(s.path, s.environ))}
	if _, err := spool.Check(string(s.SharedDir)); err != nil {
		problems = append(problems, fmt.Errorf("%w: %w", err, provider.Fix("set VKUBELET_SLURM_SHARED_DIR to a folder of your own that the compute nodes have too")))
	}
	if problems = slices.DeleteFunc(problems, func(err error) bool { return err == nil }); len(problems) > 0 {
		return &provider.Problems{Summary: "the slurm provider cannot run here", List: problems}
	}
	return nil
}

func checkCommands(client *batch.Client) error {
	missing := slices.DeleteFunc([]string{"sbatch", "squeue", "scancel", "scontrol", "sinfo"}, func(name string) bool {
		_, err := client.LookPath(name)
		return err == nil
	})
	if len(missing) > 0 {
		return fmt.Errorf("PATH lacks Slurm's %s: %w", strings.Join(missing, ", "), provider.Fix("run the agent on a login node, and load Slurm's module first if the site has one"))
	}
	// Each cluster numbers its own jobs, so scancel would end another job of the same ID.
	if cluster := client.Cluster(); strings.Contains(cluster, ",") || strings.EqualFold(cluster, "all") {
		return fmt.Errorf("SLURM_CLUSTERS=%s names several clusters: %w", cluster, provider.Fix("set it to one, and run an agent for each"))
	}
	return nil
}

// apptainerVersion is nil if Apptainer does not tell in time, as on a slow file system.
func (s *Settings) apptainerVersion(client *batch.Client) (*version.Version, error) {
	file, err := client.LookPath("apptainer")
	if err != nil {
		return nil, err
	}
	ctx, cancel := context.WithTimeout(context.Background(), versionTimeout)
	defer cancel()
	cmd := exec.CommandContext(ctx, file, "--version")
	cmd.Env = append(slices.Clip(s.environ), "PATH="+s.path)
	cmd.WaitDelay = time.Second
	output, err := cmd.CombinedOutput()
	if err != nil && ctx.Err() == nil {
		return nil, fmt.Errorf("%s does not run (%w): %.200s", file, err, strings.TrimSpace(string(output)))
	}
	var found *version.Version
	if match := regexp.MustCompile(`version (\d+\.\d+(\.\d+)?)`).FindSubmatch(output); match != nil {
		found, _ = version.ParseGeneric(string(match[1]))
	}
	return found, nil
}

// CheckBackend implements provider.BackendChecker. It asks Slurm about the job of a pod that chooses nothing.
func (s *Settings) CheckBackend(ctx context.Context) error {
	client := batch.NewClient(s.path, s.environ)
	partitions, err := client.Partitions(ctx)
	if errors.Is(err, context.DeadlineExceeded) {
		err = errors.New("sinfo has no answer from Slurm's controller")
	}
	if err != nil {
		return fmt.Errorf("%w: %w", err, provider.Fix("see that sinfo works in this shell, and that SLURM_CONF is set if the site needs it"))
	}
	partition, err := findPartition(partitions, s.Partition)
	if err != nil {
		return fmt.Errorf("%w: %w", err, provider.Fix("set VKUBELET_SLURM_PARTITION to one of them"))
	}
	if limit := time.Duration(s.TimeLimit); s.QOS == "" && partition.MaxTime > 0 && limit > partition.MaxTime {
		return fmt.Errorf("the partition %s allows %s at most, so jobs would wait for ever: %w",
			partition.Name, batch.TimeLimit(partition.MaxTime), provider.Fix("lower VKUBELET_SLURM_TIME_LIMIT"))
	}
	if err := s.testJob(ctx, client, partitions, nil); err != nil {
		return fmt.Errorf("sbatch --test-only takes no job for the partition %s: %w: %w", partition.Name, err, fixForSubmission(err))
	}
	return nil
}

// testJob asks whether Slurm would take the job of a pod with these annotations.
func (s *Settings) testJob(ctx context.Context, client *batch.Client, partitions batch.Partitions, annotations map[string]string) error {
	request, err := s.request(&v1.Pod{ObjectMeta: metav1.ObjectMeta{Namespace: "vkubelet", Name: "doctor", Annotations: annotations}}, partitions)
	if err != nil {
		return err
	}
	request.Script = "#!/bin/sh\ntrue\n"
	request.WorkDir = string(s.SharedDir)
	request.Output = "/dev/null"
	return client.Test(ctx, request)
}

// fixForSubmission names the setting that Slurm's words point to.
func fixForSubmission(err error) provider.Fix {
	refusal, refused := errors.AsType[*batch.Refusal](err)
	if !refused {
		return "try again later, and ask the site's administrators if it lasts"
	}
	says := func(pattern string) bool { return regexp.MustCompile("(?i)" + pattern).MatchString(refusal.Message) }
	switch {
	case says(`MaxWall|time limit`):
		return "set VKUBELET_SLURM_TIME_LIMIT to what the partition and your QOS allow"
	case says(`node configuration is not available|node not available`):
		// Unlike a submission, the test fails while no node is up.
		return "see with sinfo that the partition has a node that is up"
	case says(`\baccount\b`):
		return "set VKUBELET_SLURM_ACCOUNT to one that `sacctmgr show associations user=$USER` lists for the partition"
	case says(`\bqos specification`):
		return "set VKUBELET_SLURM_QOS to one that `sacctmgr show associations user=$USER` lists"
	}
	return "set VKUBELET_SLURM_PARTITION, VKUBELET_SLURM_ACCOUNT, VKUBELET_SLURM_QOS and VKUBELET_SLURM_TIME_LIMIT as you would for sbatch"
}

// Inspect implements provider.Inspector.
func (s *Settings) Inspect(ctx context.Context) []provider.Finding {
	client := batch.NewClient(s.path, s.environ)
	return slices.Concat(s.inspectPrograms(client), s.inspectSharedDir(ctx), s.inspectChoices(ctx, client))
}

// inspectPrograms only warns, because the compute nodes may have programs that this host lacks.
func (s *Settings) inspectPrograms(client *batch.Client) (found []provider.Finding) {
	warn := func(check, detail string, fix provider.Fix) {
		found = append(found, provider.Finding{Check: check, Detail: detail, Fix: fix, Warning: true})
	}
	const unlessThere = ", unless doctor --trial finds that the compute nodes have it"
	const getApptainer = "load the site's module of Apptainer " + oldestApptainer + " or later, or install it in a folder that the compute nodes have too" + unlessThere
	switch known, err := s.apptainerVersion(client); {
	case err != nil:
		warn("Apptainer", err.Error(), getApptainer)
	case known == nil:
	case known.LessThan(version.MustParseGeneric(oldestApptainer)):
		warn("Apptainer", "version "+known.String()+" is too old", getApptainer)
	default:
		found = append(found, provider.Finding{Check: "Apptainer", Detail: "version " + known.String()})
	}
	if _, err := client.LookPath("nsenter"); err != nil {
		warn("nsenter", "it is not on PATH, and no container can run without it", "add util-linux to PATH"+unlessThere)
	}
	switch program, err := egress.Find(s.path); {
	case s.onHostNetwork():
	case err != nil:
		warn("pod network", err.Error()+", so only pods with hostNetwork could run", "add one to PATH or set VKUBELET_SLURM_NETWORK=host"+unlessThere)
	default:
		found = append(found, provider.Finding{Check: "pod network", Detail: "through " + program.Path})
	}
	if info, ok := debug.ReadBuildInfo(); ok && slices.Contains(info.Settings, debug.BuildSetting{Key: "CGO_ENABLED", Value: "1"}) {
		warn("program", "it was built with cgo, and so may not start inside an image", "use a released binary, or build with CGO_ENABLED=0")
	}
	return found
}

func (s *Settings) inspectSharedDir(ctx context.Context) []provider.Finding {
	nearest, err := spool.Check(string(s.SharedDir))
	if err != nil {
		return nil // CheckHost reports it.
	}
	usage, err := disk.UsageWithContext(ctx, nearest)
	if err != nil {
		return nil // Not every file system tells.
	}
	finding := provider.Finding{Check: "shared folder", Detail: fmt.Sprintf("%s has %.1f GiB free, quotas aside", s.SharedDir, float64(usage.Free)/(1<<30))}
	switch {
	case usage.Free < leastSharedSpace:
		finding.Fix = "free some, or put VKUBELET_SLURM_SHARED_DIR on a larger file system"
	case usage.Free < uint64(s.ImageCacheSize):
		finding.Detail += ", and images may take " + s.ImageCacheSize.String()
		finding.Fix = "free some, or lower VKUBELET_SLURM_IMAGE_CACHE_SIZE"
		finding.Warning = true
	}
	return []provider.Finding{finding}
}

// inspectChoices tries each name that an annotation may choose. It only warns, as a name may be meant to go with another.
func (s *Settings) inspectChoices(ctx context.Context, client *batch.Client) (found []provider.Finding) {
	choices := []struct {
		annotation, variable string
		names                []string
	}{
		{annotationPartition, "VKUBELET_SLURM_ALLOWED_PARTITIONS", s.AllowedPartitions},
		{annotationAccount, "VKUBELET_SLURM_ALLOWED_ACCOUNTS", s.AllowedAccounts},
		{annotationQOS, "VKUBELET_SLURM_ALLOWED_QOS", s.AllowedQOS},
	}
	partitions, err := client.Partitions(ctx)
	if err != nil {
		return nil // CheckBackend reports it.
	}
	partition, _ := partitions.Find(s.Partition)
	found = append(found, provider.Finding{Check: "partition", Detail: fmt.Sprintf("%s is %s; nodes: %d, CPUs: %d, memory: %d GiB, GPUs: %d",
		partition.Name, partition.State, partition.Nodes, partition.CPUs, partition.MemoryMiB>>10, partition.GPUs)})
	for _, choice := range choices {
		for _, name := range choice.names {
			err := s.testJob(ctx, client, partitions, map[string]string{choice.annotation: name})
			if refusal, refused := errors.AsType[*batch.Refusal](err); refused {
				found = append(found, provider.Finding{
					Check: "annotations", Detail: fmt.Sprintf("Slurm refuses a pod that chooses only %s=%s: %s", choice.annotation, name, refusal.Message),
					Fix: provider.Fix("correct " + choice.variable + ", unless such pods ask for more"), Warning: true,
				})
			}
		}
	}
	return found
}
