package agent

import (
	"strings"
	"testing"
)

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
		config, err := LoadConfig(environ(t, "VKUBELET_PROVIDER=plugin", "VKUBELET_PLUGIN_URL="+typed))
		if err != nil {
			t.Errorf("%q: %v", typed, err)
			continue
		}
		if u := config.PluginURL.URL(); u.Scheme+" "+u.Host+" "+u.Path != want {
			t.Errorf("%q: got %#v, want %q", typed, u, want)
		}
	}
}
