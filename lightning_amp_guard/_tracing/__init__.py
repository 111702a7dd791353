"""Following values through a step, op by op."""
