package slurm

import (
	"slices"
	"strings"
	"testing"

	"github.com/vkubelet/vkubelet/provider"
	"github.com/vkubelet/vkubelet/provider/setting"
)

// completedSettings reads variables, each as NAME=value, as the agent does.
func completedSettings(t *testing.T, variables ...string) (*Settings, *setting.Loader) {
	t.Helper()
	environ := map[string]string{"VKUBELET_SLURM_SHARED_DIR": "/work/alice/shared", "HOME": "/home/alice"}
	for _, variable := range variables {
		name, value, _ := strings.Cut(variable, "=")
		environ[name] = value
	}
	settings, loader := new(Settings), setting.NewLoader(environ)
	if _, err := loader.Declare("", settings); err != nil {
		t.Fatal(err)
	}
	loader.Parse()
	settings.Complete(provider.AgentSettings{StateDir: "/work/alice/state", CredentialFiles: []string{"/work/alice/keys/kubeconfig"}}, loader)
	return settings, loader
}

func TestSettingsTakeWhatPeopleType(t *testing.T) {
	s, loader := completedSettings(t, "VKUBELET_SLURM_PARTITION=debug*", "VKUBELET_SLURM_ALLOWED_PARTITIONS=\" gpu, cpu-2 long,\"\r",
		"VKUBELET_SLURM_ADVERTISE_ADDRESS=[2001:db8::1]", "VKUBELET_SLURM_NETWORK=Host", "VKUBELET_ALLOWED_HOST_PATHS=~/data, /project",
		"PATH=.:/opt/slurm/bin::/usr/bin", "SLURM_JWT=hunter2", "SBATCH_ARRAY_INX=1-9")
	if mistakes := loader.Mistakes(); mistakes != nil {
		t.Fatal(mistakes)
	}
	site := s.site()
	got := slices.Concat([]string{s.Partition, s.AdvertiseAddress, site.Path}, s.AllowedPartitions, site.AllowedHostPaths, s.environ)
	want := []string{"debug", "2001:db8::1", "/opt/slurm/bin:/usr/bin", "gpu", "cpu-2", "long", "/home/alice/data", "/project", "HOME=/home/alice"}
	if !slices.Equal(got, want) || !site.HostNetwork {
		t.Errorf("got %q, want %q, with the site %+v", got, want, site)
	}
	if slices.ContainsFunc(loader.Variables, func(v *setting.Variable) bool { return v.Name == "VKUBELET_START_KEEPER" }) {
		t.Error("the provider has the keeper's variable")
	}
}

func TestSettingsMistakes(t *testing.T) {
	for variable, cause := range map[string]string{
		"VKUBELET_SLURM_PARTITION=a,b":                "not one name",
		"VKUBELET_SLURM_ACCOUNT=--wrap=x":             "not one name",
		"VKUBELET_SLURM_ALLOWED_QOS=high;low":         "not one name",
		"VKUBELET_SLURM_ALLOWED_ACCOUNTS=*":           "not one name",
		"VKUBELET_SLURM_LINK_ADDRESS=off":             "cannot be off",
		"VKUBELET_SLURM_ADVERTISE_ADDRESS=login:7000": "without a port",
		"VKUBELET_SLURM_ADVERTISE_ADDRESS=0.0.0.0":    "cannot dial",
		"VKUBELET_SLURM_SHARED_DIR=/work/%j":          "'%'",
		"VKUBELET_SLURM_SCRATCH_DIR=/a:/b":            "':'",
		"VKUBELET_SLURM_MAX_TIME_LIMIT=1h":            "less than",
	} {
		_, loader := completedSettings(t, "VKUBELET_SLURM_TIME_LIMIT=2h", variable)
		name, _, _ := strings.Cut(variable, "=")
		if got := loader.Mistakes(); len(got) != 1 || !strings.HasPrefix(got[0], name) || !strings.Contains(got[0], cause) {
			t.Errorf("%s: got %q, want one mistake with %q", variable, got, cause)
		}
	}
}
