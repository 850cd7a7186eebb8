package agent

import (
	"strings"
	"testing"
)

const asContainer = "VKUBELET_PROVIDER=container"

func TestDockerConfigIsFoundAsDockerFindsIt(t *testing.T) {
	named := writeFile(t, "{}")
	for setting, want := range map[string]string{
		"DOCKER_CONFIG=":                  "/home/u/.docker/config.json",
		"DOCKER_CONFIG=/etc/docker":       "/etc/docker/config.json",
		"VKUBELET_DOCKER_CONFIG=" + named: named,
	} {
		config, err := LoadConfig(environ(t, asContainer, setting))
		if err != nil {
			t.Errorf("%s: %v", setting, err)
		} else if string(config.DockerConfig) != want {
			t.Errorf("%s: got %s, want %s", setting, config.DockerConfig, want)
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
