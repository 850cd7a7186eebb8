package agent

import (
	"slices"
	"strings"
	"testing"
)

func TestFolderListTakesWhatPeopleType(t *testing.T) {
	load := func(value string) (*Config, error) {
		return LoadConfig(environ(t, "VKUBELET_PROVIDER=process", "HOME=/home/ci", "VKUBELET_ALLOWED_HOST_PATHS="+value))
	}
	want := FolderList{"/var/my cache", "/home/ci/go"}
	for _, value := range []string{
		"/var/my cache,/home/ci/go", "/var/my cache:/home/ci/go", " /var/my cache/ , ~/go,\r", `"/var/my cache,~/go"`,
	} {
		if config, err := load(value); err != nil {
			t.Errorf("%q: %v", value, err)
		} else if !slices.Equal(config.AllowedHostPaths, want) {
			t.Errorf("%q gave %q", value, config.AllowedHostPaths)
		}
	}
	for _, value := range []string{"/a /b", "/a;/b", "/a,$HOME/b"} {
		if _, err := load(value); err == nil || !strings.Contains(err.Error(), "VKUBELET_ALLOWED_HOST_PATHS") {
			t.Errorf("%q: %v", value, err)
		}
	}
}
