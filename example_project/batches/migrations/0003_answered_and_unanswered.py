from django.db import migrations, models


class Migration(migrations.Migration):
    dependencies = [("batches", "0002_created_at_and_refusals")]

    operations = [
        migrations.AddField("job", "answered", models.PositiveIntegerField(default=0)),
        migrations.AddField("job", "unanswered", models.PositiveIntegerField(default=0)),
    ]
