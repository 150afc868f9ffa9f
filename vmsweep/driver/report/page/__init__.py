"""Render report.html, a single file that loads nothing from the network.

Start at html.py, which fills the template page.html with the tables and embeds page.css, page.js and the data. In the
browser, page.js draws the plots and lists the episodes. episode_details.py collects the text of an episode's dialog.
"""
