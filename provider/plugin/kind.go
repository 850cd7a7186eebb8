package plugin

import "github.com/vkubelet/vkubelet/provider"

// Kind declares the plugin provider.
func Kind() provider.Kind {
	return provider.Kind{
		Name:     "plugin",
		Summary:  "hands each pod to a plugin that speaks interLink's protocol, such as Slurm's",
		Settings: func() provider.Settings { return &Settings{settle: defaultSettle} },
	}
}
