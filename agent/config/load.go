package config

import (
	"errors"
	"fmt"
	"maps"
	"os"
	"path/filepath"
	"runtime"
	"slices"
	"strings"

	"k8s.io/apimachinery/pkg/util/validation"

	"github.com/vkubelet/vkubelet/agent/statedir"
	"github.com/vkubelet/vkubelet/provider"
	"github.com/vkubelet/vkubelet/provider/setting"
)

// ProviderVariable chooses among the kinds.
const ProviderVariable = "VKUBELET_PROVIDER"

// Program describes the binary that runs the agent.
type Program struct {
	// Name is what messages call the program and its systemd unit.
	Name string
	// DirName names its default state directory and its folder in /etc, which keeps
	// it apart from other agents on the host.
	DirName string
	Version string
	Kinds   []provider.Kind
}

// EnvFile returns the file from which the program's systemd unit takes its settings.
func (p Program) EnvFile() string { return filepath.Join("/etc", p.DirName, p.DirName+".env") }

// Load reads the settings from environ, fills in the defaults and loads the files
// that they name. With an *Error it still returns a Config, which has every setting
// that is right. Any other error is a mistake in the kinds, and comes with none.
func Load(program Program, environ map[string]string) (*Config, error) {
	c, err := parse(program, environ)
	if err != nil {
		return nil, err
	}
	for _, name := range c.ProviderVariables {
		if c.Loader.Variable(name).Missing() {
			c.Loader.Refuse(name, "the %s provider needs it", c.Provider)
		}
	}
	c.resolveStateDir()
	c.checkNode()
	c.checkListeners()
	c.loadCredentials()
	c.loadCertificates()
	c.checkPodAccess()
	c.checkEdge()
	c.checkElection()
	c.checkGates()
	c.checkGateway()
	c.completeProvider(false)
	return c, c.err()
}

// LoadForReset is Load for the tenant of a state directory, whichever provider the
// environment names. It needs no credentials, and no file that the settings name.
func LoadForReset(program Program, environ map[string]string, tenant statedir.Tenant) (*Config, error) {
	forTenant := map[string]string{}
	maps.Copy(forTenant, environ)
	forTenant[ProviderVariable] = tenant.Provider
	c, err := parse(program, forTenant)
	if err != nil {
		return nil, err
	}
	c.resolveStateDir()
	c.NodeName = tenant.Node
	if err := c.err(); err != nil {
		return nil, err
	}
	c.completeProvider(true)
	return c, nil
}

// StateDir returns the state directory, whatever the other settings are.
func StateDir(program Program, environ map[string]string) (string, error) {
	c := &Config{Program: program, Loader: setting.NewLoader(environ)}
	if _, err := c.Loader.Declare("", c); err != nil {
		return "", err
	}
	c.Loader.Variables = []*setting.Variable{c.Loader.Variable("VKUBELET_STATE_DIR")}
	c.Loader.Parse()
	c.resolveStateDir()
	return string(c.StateDir), c.err()
}

// CheckKinds says what is wrong with a program's list of providers.
func CheckKinds(program Program) error {
	_, err := parse(program, nil)
	return err
}

// parse reads each variable on its own, those of the providers that are not chosen included.
func parse(program Program, environ map[string]string) (*Config, error) {
	kinds := program.Kinds
	if len(kinds) == 0 {
		return nil, errors.New("the program lists no provider")
	}
	c := &Config{Program: program, Loader: setting.NewLoader(environ), environ: environ}
	if _, err := c.Loader.Declare("", c); err != nil {
		return nil, err
	}
	stateDir := c.Loader.Variable("VKUBELET_STATE_DIR")
	stateDir.DefaultNote = fmt.Sprintf(stateDir.DefaultNote, program.DirName)
	choice := c.Loader.Variable(ProviderVariable)
	settings := make([]provider.Settings, len(kinds))
	variables := make([][]*setting.Variable, len(kinds))
	for i, kind := range kinds {
		switch {
		case len(validation.IsDNS1123Label(kind.Name)) > 0:
			return nil, fmt.Errorf("%q cannot name a provider: use lower-case letters, digits and hyphens", kind.Name)
		case slices.Contains(choice.Keywords, kind.Name):
			return nil, fmt.Errorf("two providers are named %s", kind.Name)
		case kind.Settings == nil:
			return nil, fmt.Errorf("the %s provider's Kind has no Settings", kind.Name)
		}
		choice.Keywords = append(choice.Keywords, kind.Name)
		settings[i] = kind.Settings()
		var err error
		if variables[i], err = c.Loader.Declare("The "+kind.Name+" provider", settings[i]); err != nil {
			return nil, fmt.Errorf("the %s provider's settings: %w", kind.Name, err)
		}
	}
	choice.Allowed = strings.Join(choice.Keywords, ", ")
	if len(kinds) == 1 {
		choice.Default = kinds[0].Name
	} else {
		choice.DefaultNote = "required"
	}

	c.Loader.Parse()
	chosen := slices.Index(choice.Keywords, c.Provider)
	if chosen < 0 {
		c.Loader.Refuse(ProviderVariable, "it is required")
		return c, nil
	}
	c.Kind = kinds[chosen]
	c.ProviderSettings = settings[chosen]
	for _, v := range variables[chosen] {
		c.ProviderVariables = append(c.ProviderVariables, v.Name)
	}
	return c, nil
}

func (c *Config) completeProvider(resetting bool) {
	completer, ok := c.ProviderSettings.(provider.Completer)
	if !ok {
		return
	}
	completer.Complete(provider.AgentSettings{
		NodeName:         c.NodeName,
		StateDir:         string(c.StateDir),
		ClusterDomain:    string(c.ClusterDomain),
		MaxPods:          c.Pods,
		RoutesGate:       c.FeatureGates.Routes,
		LoadBalancerGate: c.FeatureGates.LoadBalancer,
		Gateway:          c.Gateway,
		Exports:          c.ReachesExports(),
		Version:          c.Program.Version,
		CredentialFiles:  c.credentialFiles(),
		LoadKubeconfig:   c.loadBackendKubeconfig,
		Resetting:        resetting,
	}, c.Loader)
}

// providersThat names the listed providers that have a capability, for a message.
func (c *Config) providersThat(can func(provider.Capabilities) bool) string {
	var names []string
	for _, kind := range c.Program.Kinds {
		if can(kind.Capabilities) {
			names = append(names, kind.Name)
		}
	}
	switch last := len(names) - 1; len(names) {
	case 0:
		return "a provider that this program lacks"
	case 1:
		return "the " + names[0] + " provider"
	default:
		return "the " + strings.Join(names[:last], ", ") + " and " + names[last] + " providers"
	}
}

func (c *Config) err() error {
	if mistakes := c.Loader.Mistakes(); mistakes != nil {
		return &Error{mistakes}
	}
	return nil
}

func (c *Config) resolveStateDir() {
	if c.StateDir != "" {
		return
	}
	systemd, _, _ := strings.Cut(c.Loader.Getenv("STATE_DIRECTORY"), ":")
	home := c.Loader.Getenv("HOME")
	xdg := c.Loader.Getenv("XDG_STATE_HOME")
	var parent string
	switch {
	case filepath.IsAbs(systemd):
		c.StateDir = setting.Path(systemd)
		return
	case os.Geteuid() == 0:
		parent = "/var/lib"
	case filepath.IsAbs(xdg):
		parent = xdg
	case !filepath.IsAbs(home):
		c.Loader.Refuse("VKUBELET_STATE_DIR", "there is no HOME to put it in")
		return
	case runtime.GOOS == "darwin":
		parent = filepath.Join(home, "Library", "Application Support")
	default:
		parent = filepath.Join(home, ".local", "state")
	}
	c.StateDir = setting.Path(filepath.Join(parent, c.Program.DirName))
}
