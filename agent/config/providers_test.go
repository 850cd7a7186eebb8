package config

import (
	"errors"
	"os"
	"slices"
	"strings"
	"testing"

	"github.com/vkubelet/vkubelet/agent/statedir"
	"github.com/vkubelet/vkubelet/provider/container"
	"github.com/vkubelet/vkubelet/provider/plugin"
	"github.com/vkubelet/vkubelet/provider/process"
	"github.com/vkubelet/vkubelet/provider/setting"
)

const asContainer = "VKUBELET_PROVIDER=container"

func TestDockerConfigIsFoundAsDockerFindsIt(t *testing.T) {
	named := writeFile(t, "{}")
	for setting, want := range map[string]string{
		"DOCKER_CONFIG=":                  "/home/u/.docker/config.json",
		"DOCKER_CONFIG=/etc/docker":       "/etc/docker/config.json",
		"VKUBELET_DOCKER_CONFIG=" + named: named,
	} {
		config, err := load(environ(t, asContainer, setting))
		if err != nil {
			t.Errorf("%s: %v", setting, err)
		} else if got := config.ProviderSettings.(*container.Settings).Images.DockerConfig; string(got) != want {
			t.Errorf("%s: got %s, want %s", setting, got, want)
		}
	}
}

func TestContainerMistakes(t *testing.T) {
	for setting, cause := range map[string]string{
		"VKUBELET_DOCKER_CONFIG=/no/such/file":                           "no such file",
		"VKUBELET_RESOLV_CONF=/no/such/file":                             "no such file",
		"VKUBELET_REGISTRY_CA=" + writeFile(t, "text"):                   "certificates",
		"VKUBELET_CNI_BIN_DIR=/a,/b":                                     "joined by colons",
		"VKUBELET_REGISTRY_MIRRORS=lab=https://u:hunter2@mirror.example": "no user, password",
	} {
		if got := mistakes(t, asContainer, setting); len(got) != 1 || !strings.Contains(got[0], cause) || strings.Contains(got[0], "hunter2") {
			t.Errorf("%s: got %q, want one mistake with %q and no password", setting, got, cause)
		}
	}
}

func TestFolderListTakesWhatPeopleType(t *testing.T) {
	loadPaths := func(value string) (*Config, error) {
		return load(environ(t, "VKUBELET_PROVIDER=process", "HOME=/home/ci", "VKUBELET_ALLOWED_HOST_PATHS="+value))
	}
	want := setting.FolderList{"/var/my cache", "/home/ci/go"}
	for _, value := range []string{
		"/var/my cache,/home/ci/go", "/var/my cache:/home/ci/go", " /var/my cache/ , ~/go,\r", `"/var/my cache,~/go"`,
	} {
		if config, err := loadPaths(value); err != nil {
			t.Errorf("%q: %v", value, err)
		} else if got := config.ProviderSettings.(*process.Settings).AllowedHostPaths; !slices.Equal(got, want) {
			t.Errorf("%q gave %q", value, got)
		}
	}
	for _, value := range []string{"/a /b", "/a;/b", "/a,$HOME/b"} {
		if _, err := loadPaths(value); err == nil || !strings.Contains(err.Error(), "VKUBELET_ALLOWED_HOST_PATHS") {
			t.Errorf("%q: %v", value, err)
		}
	}
}

func TestRemoteAndStandbyMistakes(t *testing.T) {
	const plugin, elect = "VKUBELET_PROVIDER=plugin", "VKUBELET_LEADER_ELECT=true"
	for _, tc := range []struct {
		want     string
		settings []string
	}{
		{"VKUBELET_REMOTE_KUBECONFIG is not set", []string{"VKUBELET_PROVIDER=cluster"}},
		{"no class can have this name", []string{"VKUBELET_PROVIDER=cluster", "VKUBELET_REMOTE_KUBECONFIG=" + writeFile(t, kubeconfig), "VKUBELET_REMOTE_LOAD_BALANCER_CLASS=a/b/c"}},
		{"/absent does not exist", []string{"VKUBELET_PROVIDER=cluster", "VKUBELET_REMOTE_KUBECONFIG=/absent"}},
		{"VKUBELET_PLUGIN_URL is not set", []string{plugin}},
		{"how the plugin is reached", []string{plugin, "VKUBELET_PLUGIN_URL=localhost:4000"}},
		{"three slashes", []string{plugin, "VKUBELET_PLUGIN_URL=unix://run/plugin.sock"}},
		{"***@host", []string{plugin, "VKUBELET_PLUGIN_URL=https://me:hunter2@host"}},
		{"VKUBELET_PLUGIN_CERT needs it", []string{plugin, "VKUBELET_PLUGIN_URL=https://host", "VKUBELET_PLUGIN_CERT=" + writeFile(t, "x")}},
		{"the token and nothing else", []string{plugin, "VKUBELET_PLUGIN_URL=https://host", "VKUBELET_PLUGIN_TOKEN_FILE=" + writeFile(t, "Bearer hunter2\n")}},
		{"no byte-order mark", []string{plugin, "VKUBELET_PLUGIN_URL=https://host", "VKUBELET_PLUGIN_TOKEN_FILE=" + writeFile(t, "\ufeffhunter2\r\n")}},
		{"a standby on another could not adopt them", []string{"VKUBELET_PROVIDER=process", elect}},
		{"a standby on another could not adopt them", []string{"VKUBELET_PROVIDER=container", elect}},
		{"only the mock provider", []string{"VKUBELET_PROVIDER=process", "VKUBELET_NODE_COUNT=2"}},
		{"no room for the number", []string{"VKUBELET_NODE_NAME=" + strings.Repeat("n", 61), "VKUBELET_NODE_COUNT=11"}},
		{"whole seconds", []string{elect, "VKUBELET_LEADER_LEASE_DURATION=5500ms"}},
		{"at least a second less", []string{elect, "VKUBELET_LEADER_RENEW_DEADLINE=12s"}},
		{"no time for a renewal", []string{elect, "VKUBELET_LEADER_RETRY_PERIOD=7s"}},
	} {
		got := mistakes(t, tc.settings...)
		if len(got) != 1 || !strings.Contains(got[0], tc.want) || strings.Contains(got[0], "hunter2") {
			t.Errorf("%q: got %q, want one mistake with %q and no secret", tc.settings, got, tc.want)
		}
	}
}

func TestPluginURLAsPeopleTypeIt(t *testing.T) {
	for typed, want := range map[string]string{
		"unix:///run/my plugin#1.sock\r": "unix  /run/my plugin#1.sock",
		"UNIX:///run//plugin.sock":       "unix  /run/plugin.sock",
		" HTTP://127.0.0.1:4000/ ":       "http 127.0.0.1:4000 ",
		`"https://hpc.example/slurm/"`:   "https hpc.example /slurm",
	} {
		config, err := load(environ(t, "VKUBELET_PROVIDER=plugin", "VKUBELET_PLUGIN_URL="+typed))
		if err != nil {
			t.Errorf("%q: %v", typed, err)
			continue
		}
		if u := config.ProviderSettings.(*plugin.Settings).URL; u.Scheme+" "+u.Host+" "+u.Path != want {
			t.Errorf("%q: got %#v, want %q", typed, u, want)
		}
	}
}

func TestContainerSettingsTakeWhatTheAgentDecides(t *testing.T) {
	config, err := load(environ(t, asContainer, "VKUBELET_POD_NETWORK=bridge", "VKUBELET_FEATURE_GATES=Routes=true", "VKUBELET_PODS=7", "VKUBELET_CLUSTER_DOMAIN=corp"))
	if err != nil {
		t.Fatal(err)
	}
	got := config.ProviderSettings.(*container.Settings)
	if !got.Network.Routes || got.Network.MaxPods != 7 || got.DNS.ClusterDomain != "corp" || got.Cgroups.PodMaxPIDs != 4096 {
		t.Errorf("got %+v", got)
	}
}

func TestResetNeedsNoKeeperUnitAndNoFile(t *testing.T) {
	given := environ(t, "VKUBELET_START_KEEPER=false", "VKUBELET_REGISTRY_CA=/no/such/file", "KUBECONFIG=/no/such/file")
	for _, name := range []string{"container", "process"} {
		config, err := LoadForReset(stock(), given, statedir.Tenant{Node: "edge", Provider: name})
		if err != nil {
			t.Fatalf("%s: %v", name, err)
		}
		var needsMore bool
		switch settings := config.ProviderSettings.(type) {
		case *container.Settings:
			needsMore = settings.Supervisor.ExternalKeeper()
		case *process.Settings:
			needsMore = settings.Supervisor.ExternalKeeper() || !settings.Unconfined
		}
		if needsMore || config.Provider != name || config.NodeName != "edge" {
			t.Errorf("%s: got node %s with %+v", name, config.NodeName, config.ProviderSettings)
		}
	}
}

func TestAProvidersSecretFilesAreCheckedLikeTheAgents(t *testing.T) {
	token, remote := writeFile(t, "hunter2"), writeFile(t, kubeconfig)
	for file, settings := range map[string][]string{
		token:  {"VKUBELET_PROVIDER=plugin", "VKUBELET_PLUGIN_URL=unix:///p", "VKUBELET_PLUGIN_TOKEN_FILE=" + token},
		remote: {"VKUBELET_PROVIDER=cluster", "VKUBELET_REMOTE_KUBECONFIG=" + remote},
	} {
		config, err := load(environ(t, settings...))
		if err := errors.Join(err, os.Chmod(file, 0o644)); err != nil {
			t.Fatal(err)
		}
		if got := config.PublicSecrets(); !slices.Equal(got, []string{file}) {
			t.Errorf("%s: got %q, want %s", settings[0], got, file)
		}
	}
}
